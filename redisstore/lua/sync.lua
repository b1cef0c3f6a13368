-- Answers one store.Request. Mirrors ledger/exchange.go.
--
-- KEYS   after the controls, for the key's scope and then for its parent's pool
--        if a limit is shared: the scope, its index and, if any limit is a
--        quota, the quotas
-- input  the request's fields; IDs of its limits; Parent, that key's path
-- Reply  { numbers, controls, verdicts, spare, usage }, as reply.go reads them

local function open()
  local parentGate, controls
  gate, parentGate, controls = loadGates()
  if input.StartStopped and not gate.started and gate.frozenAt == FOREVER then gate.stopped = true end
  local first, each = #controls + 2, input.Quotas and 3 or 2
  visits = {}
  for k = first, #KEYS, each do
    local pool = k > first
    local v = {
      key = KEYS[k], indexKey = KEYS[k + 1], quotaKey = KEYS[k + 2], pool = pool, limits = {}, skip = 0,
      gate = pool and parentGate or gate, path = pool and input.Parent or input.Key.Path,
    }
    loadScope(v)
    visits[#visits + 1] = v
  end
  for i, limit in ipairs(input.Limits or NONE) do
    local limits = visits[limit.Shared and 2 or 1].limits
    limits[#limits + 1] = i
  end
  return controls
end

-- cleared reports whether the nth scope was reset or evicted since the receipt.
local function cleared(v, n)
  if v.was then return v.was.resetAt < v.gate.resetAt end
  return v.gate.resetAt > receipt.At or recreated(v, n) and header.wipedAt >= receipt.At
end

local function attach(v, c, empty)
  local meter = meterOf(c.kind)
  c.x = { meter = meter, frozen = min(now, v.gate.frozenAt), lag = v.scope.lag }
  if empty then meter.empty(c) end
  meter.open(c)
end

-- prepare brings the scope's counters up to date with its controls and the request.
local function prepare(v)
  local scope = v.scope
  local reset = scope.resetAt < v.gate.resetAt
  if reset then scope.resetAt, scope.floor = v.gate.resetAt, min(v.gate.resetAt, now) end
  scope.lag = max(scope.lag, input.Lag)
  for _, c in pairs(scope.counters) do
    if reset then c.born, c.lease = scope.floor, nil end
    attach(v, c, reset)
  end
  for _, i in ipairs(v.limits) do
    local limit, id = input.Limits[i], ids[i]
    local c = scope.counters[id]
    if not c then
      c = { kind = limit.Kind, window = limit.Window, held = 0, born = now }
      scope.counters[id] = c
      attach(v, c, true)
    end
    if c.kind == BUCKET then
      if c.refill and c.refill ~= limit.Refill then Bucket.charge(c, now, 0) end
      c.refill = limit.Refill
    elseif c.kind == ALIGNED then
      c.zone = { limit.Zone.Before, limit.Zone.Change, limit.Zone.After }
    elseif c.kind == QUOTA then
      c.x.quota = decode(call('HGET', v.quotaKey, id), v.quotaKey)
      c.x.balance = c.x.quota and c.x.quota.balance
    end
    c.max, counters[i] = limit.Max, c
  end
end

-- lend grants spare permits if all of the limits are far from reached.
local function lend()
  if not input.Spare or gate.stopped or gate.frozenAt ~= FOREVER or gate.pausedUntil > now or gate.strikes > 0 or recovery > 0 then
    return
  end
  for _, v in ipairs(visits) do
    if v.scope.waiting > 0 or v.record.line or recalling(v) then return end
  end
  local spare = {}
  for i, c in ipairs(counters) do
    spare[i] = min(input.Spare[i], spareOf(c))
    if spare[i] == 0 and (input.Spare[i] > 0 or c.kind == QUOTA) then return end
  end
  take(spare, HOLD)
  visits[1].record.spare = spare
  for _, v in ipairs(visits) do v.scope.lent = true end
end

-- write stores the scope's record and any others, and renews its expiry.
local function write(v, ...)
  call('HSET', v.key, 'scope', pack(v.scope), ...)
  if v.gate.frozenAt ~= FOREVER then
    call('PERSIST', v.key)
    call('PERSIST', v.indexKey)
  else
    local ms = ttl(v.scope.expires)
    call('PEXPIRE', v.key, ms)
    call('PEXPIRE', v.indexKey, ms)
  end
end

local function save(v)
  local scope, woken = v.scope, wake(v)
  if #woken > 0 then events[#events + 1] = { Kind = EVENT_TURN, Holders = woken } end
  count(scope, v.record, 1)
  index(v, holder, v.record, v.was)
  if v.swept then fileSwept(v) end
  for _, i in ipairs(v.limits) do
    local x = counters[i].x
    x.asked = true
    if x.quota and x.quota.balance ~= x.balance then call('HSET', v.quotaKey, ids[i], pack(x.quota)) end
  end
  scope.expires = max(scope.expires, now + input.Lease)
  for id, c in pairs(scope.counters) do
    local x = c.x
    local idleAt = x.meter.idleAt(c, now + input.Lease)
    scope.expires = max(scope.expires, idleAt)
    if c.held == 0 and idleAt <= x.frozen and not x.asked then scope.counters[id] = nil end
    x.meter.seal(c)
    c.x = nil
  end
  write(v, holder, pack(v.record))
end

local function flag(b) return b and 1 or 0 end

local controls = open()
local own = visits[1]
local last = visits[#visits]
writing = holder ~= '' and not (own.was and own.was.seq >= input.Seq)
if input.Doubt then header.lostAt = now end

local lost, wasCleared = false, writing and receipt.Seq > 0
for n, v in ipairs(visits) do
  wasCleared = wasCleared and cleared(v, n)
  if writing then
    lost = checkMemory(v, n) or lost
    if v.fresh then
      call('DEL', v.key, v.indexKey)
    elseif call('ZCARD', v.indexKey) == 0 then
      reindex(v)
    end
  end
end
lost = lost and not input.Restore

local usage = {}
if lost then
  for _, v in ipairs(visits) do
    v.scope.expires = max(v.scope.expires, now + input.Lease)
    write(v)
  end
else
  for _, v in ipairs(visits) do
    prepare(v)
    if writing then
      applyReport(v)
    elseif v.was then
      count(v.scope, v.was, -1)
    end
    sweep(v)
    loadFront(v)
  end
  for _, c in ipairs(counters) do c.x.meter.age(c) end
  recovery = recoveryLeft(visits)
  decide()
  if writing then lend() end
  for i, c in ipairs(input.Report and counters or NONE) do usage[i] = { usageOf(c) } end
  for _, v in ipairs(writing and visits or NONE) do save(v) end
end
if holder ~= '' or #events > 0 or input.Doubt then
  finish(max(own.scope.expires, last.scope.expires, now + input.Lease))
end

local record = own.record or own.was
for n, blob in ipairs(controls) do
  if blob == input.Controls[n] then controls[n] = 0 end
end
return {
  {
    now, header.born, header.expires, flag(lost), flag(wasCleared), flag(recalled), retry, own.scope.waiting,
    flag(gate.stopped), flag(not gate.stopped and gate.frozenAt ~= FOREVER), max(0, gate.pausedUntil - now),
    gate.strikes, gate.probeDepth, gate.probeRound,
    record and record.seq or 0, record and record.first or 0, record and record.at or 0,
    record and own.scope.expires or 0, record and last ~= own and last.scope.expires or 0,
    flag(record and record.seq == input.Seq and record.spare),
  },
  controls, verdicts, record and record.spare or NONE, usage,
}
