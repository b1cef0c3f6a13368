-- The order of waiters between holders. Mirrors ledger/queue.go.

local FRONT_HOLDERS, FRONT_PLACES = 16, 16

local ids, holder = input.IDs, input.Holder
local counters = {} -- in the order of the request's limits

local function zeros()
  local amounts = {}
  for i = 1, #ids do amounts[i] = 0 end
  return amounts
end

local ZEROS = zeros()

local function add(sum, amounts)
  for i = 1, #sum do sum[i] = sum[i] + amounts[i] end
end

-- join adds a place to the end of a line. A run of waiters also has the rank of
-- its last, and the last place of a full line takes in all that follow.
local function join(line, place)
  local tail = line[FRONT_PLACES + 1]
  if not tail then
    line[#line + 1] = place
    return
  end
  tail.lastPriority, tail.lastSince = place.lastPriority or place.priority, place.lastSince or place.since
  tail.calls = tail.calls + place.calls
  add(tail.cost, place.cost)
end

local function loadFront(v)
  v.rivals, v.sure, v.maybe, v.headroom = NONE, ZEROS, ZEROS, 0
  if v.scope.waiting == 0 then return end
  v.rivals, v.sure = {}, zeros()
  for _, member in ipairs(call('ZRANGEBYSCORE', v.indexKey, '0', '0', 'LIMIT', '0', FRONT_HOLDERS + 1 + v.skip)) do
    local id = member:sub(RANK_SIZE + 1)
    local h = id ~= holder and #v.rivals < FRONT_HOLDERS and loadHolder(v, id)
    if h and h.line and due(h) > now then
      h.id, h.next, h.at = id, 1, {}
      for j, limit in ipairs(h.ids) do h.at[limit] = j end
      v.rivals[#v.rivals + 1] = h
    end
  end
end

-- addCost adds a cost in the order of a rival's limits to sum, in the order of ours.
local function addCost(sum, rival, cost)
  for i, id in ipairs(ids) do sum[i] = sum[i] + (cost[rival.at[id] or 0] or 0) end
end

-- advance counts what comes before a rank, which must not precede the last one.
local function advance(v, priority, since)
  if #v.rivals == 0 then return end
  local function before(p, s, id)
    if p ~= priority then return p > priority end
    return s < since or s == since and (id < holder or holder == '')
  end
  local maybe = zeros()
  for _, r in ipairs(v.rivals) do
    local place = not (v.pool and r.path == input.Key.Path) and r.line[r.next]
    while place and before(place.priority, place.since, r.id) do
      v.any, v.headroom = true, max(v.headroom, place.headroom or 0)
      if place.lastSince and not before(place.lastPriority, place.lastSince, r.id) then
        addCost(maybe, r, place.cost)
        break
      end
      addCost(v.sure, r, place.cost)
      r.next = r.next + 1
      place = r.line[r.next]
    end
  end
  local last = v.rivals[FRONT_HOLDERS]
  v.deep = last and before(last.line[1].priority, last.line[1].since, last.id)
  for i, id in ipairs(ids) do maybe[i] = v.deep and (v.scope.queued[id] or 0) or maybe[i] + v.sure[i] end
  v.maybe = maybe
end

-- wake names the holders that should ask again.
local function wake(v)
  if #v.rivals == 0 or not (v.progress or v.freed) then return NONE end
  local woken, demand = {}, zeros()
  for n, r in ipairs(v.rivals) do
    addCost(demand, r, r.line[1].cost)
    for _, i in ipairs(v.limits) do
      local c = counters[i]
      if n > 1 and capped(c) and c.held + demand[i] > c.max then return woken end
    end
    if r.parked or v.freed then woken[#woken + 1] = r.id end
  end
  return woken
end
