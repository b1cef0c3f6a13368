-- The counts of one key, or the pool that its children share. Mirrors
-- ledger/scope.go.
--
-- A scope is a hash: its record under 'scope', and each holder's under its ID.
-- Its index is a sorted set of three ranges: active holders score their due
-- time, lingering ones minus theirs, and holders with waiters also have a
-- member at score 0 that sorts by their first waiter. A scope that has had only
-- one holder names it as sole instead, and has no index.
--
-- A visit v is the part of this script that concerns one scope, v.scope.

local LINGER_LEASES = 6
local SWEEP_AT_ONCE = '512'
local RANK_SIZE = 24

local function active(h)
  if h.lapsed then return false end
  for _, n in ipairs(h.held) do
    if n > 0 then return true end
  end
  return h.line
end

local function due(h) return h.at + (active(h) and 1 or 1 + LINGER_LEASES) * h.lease end

local function queueMember(h, id)
  local first = h and h.line and h.line[1]
  return first and format('%08d%016d', 50000000 - first.priority, first.since) .. id
end

local function index(v, id, h, was)
  local at, member, old = due(h), queueMember(h, id), queueMember(was, id)
  v.scope.sweepAt = min(v.scope.sweepAt, at)
  call('ZADD', v.indexKey, int(active(h) and at or -at), id)
  if old and old ~= member then call('ZREM', v.indexKey, old) end
  if member and old ~= member then call('ZADD', v.indexKey, '0', member) end
end

-- reindex builds the index when a second holder comes, or if it was evicted.
local function reindex(v)
  v.scope.sole = ''
  local fields = call('HGETALL', v.key)
  for i = 1, #fields, 2 do
    if fields[i] ~= 'scope' then index(v, fields[i], decodeHolder(fields[i + 1], v.key)) end
  end
end

local function loadScope(v)
  local found = call('HMGET', v.key, 'scope', holder)
  local scope = found[1] and decodeScope(found[1], v.key)
  -- A scope with no expiry is pinned by a drain.
  if scope and (now < scope.expires or call('PTTL', v.key) == -1) then
    v.scope, v.was = scope, decodeHolder(found[2], v.key)
  else
    v.scope, v.fresh = newScope(), true
  end
end

local function loadHolder(v, id) return decodeHolder(call('HGET', v.key, id), v.key) end

-- indexed returns members of the index from one score to another. Without an
-- index, the sole holder is the only candidate.
local function indexed(v, from, to, most)
  local sole = v.scope.sole
  if v.fresh or sole ~= '' then return (v.fresh or sole == holder) and NONE or { sole } end
  return call('ZRANGEBYSCORE', v.indexKey, from, to, 'LIMIT', '0', most)
end

-- count adds h's waiters to the totals, or with sign -1 removes them.
local function count(scope, h, sign)
  if not h.line then return end
  if scope.queued == NONE then scope.queued = {} end
  for _, place in ipairs(h.line) do
    scope.waiting = scope.waiting + sign * place.calls
    for i, id in ipairs(h.ids) do scope.queued[id] = (scope.queued[id] or 0) + sign * place.cost[i] end
  end
  if scope.waiting == 0 then scope.queued = NONE end
end

-- withdraw takes h's holds and waiters out of the totals.
local function withdraw(scope, h)
  if h.lapsed then return end
  for i, id in ipairs(h.ids) do
    if h.held[i] > 0 then scope.counters[id].held = scope.counters[id].held - h.held[i] end
  end
  count(scope, h, -1)
end

-- nextLapse is when the first lease of another holder runs out.
local function nextLapse(v)
  for _, id in ipairs(indexed(v, '(' .. int(now), '+inf', '2')) do
    local h = id ~= holder and loadHolder(v, id)
    if h and active(h) and due(h) > now then return due(h) end
  end
  return FOREVER
end

-- sweep charges the holds of holders whose lease has run out. They are filed
-- again by fileSwept.
local function sweep(v)
  local scope = v.scope
  if scope.sole == holder and holder ~= '' or scope.sole == '' and now < scope.sweepAt then return end
  v.swept = {}
  for _, id in ipairs(indexed(v, '(0', int(now), SWEEP_AT_ONCE)) do
    local h = id ~= holder and loadHolder(v, id)
    if h and active(h) and due(h) <= now then
      withdraw(scope, h)
      for i, limit in ipairs(h.ids) do
        local c = scope.counters[limit]
        if h.held[i] > 0 and due(h) >= scope.floor then c.meter.charge(c, due(h), h.held[i]) end
      end
      v.swept[id], v.freed, v.skip = h, true, v.skip + 1
    end
  end
end

local function fileSwept(v)
  for id, h in pairs(v.swept) do
    local was = { line = h.line }
    h.lapsed, h.line = true, false
    index(v, id, h, was)
    call('HSET', v.key, id, encodeHolder(h))
  end
  local gone = call('ZRANGEBYSCORE', v.indexKey, int(-now), '(0', 'LIMIT', '0', SWEEP_AT_ONCE)
  if #gone > 0 then
    v.scope.forgotAt = now
    call('ZREM', v.indexKey, unpack(gone))
    call('HDEL', v.key, unpack(gone))
  end
  local lapse = call('ZRANGEBYSCORE', v.indexKey, '(0', '+inf', 'WITHSCORES', 'LIMIT', '0', '1')[2]
  local forget = call('ZREVRANGEBYSCORE', v.indexKey, '(0', '-inf', 'WITHSCORES', 'LIMIT', '0', '1')[2]
  v.scope.sweepAt = min(tonumber(lapse) or FOREVER, -(tonumber(forget) or -FOREVER))
end
