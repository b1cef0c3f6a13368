-- Reading one store.Request, as request.go writes it.

-- The request being answered, and what most functions need of it.
local req, holder, lease, ids
local counters -- in the order of its limits

local idLists, limitLists = {}, {} -- the requests of one script mostly share these

-- idsOf splits a shape: the IDs of a list of limits, each followed by a newline.
local function idsOf(shape)
  if not idLists[shape] then
    local list = {}
    for id in shape:gmatch('(.-)\n') do list[#list + 1] = id end
    idLists[shape] = list
  end
  return idLists[shape]
end

-- limitsOf returns the limits, with the indexes of those that count in the key's
-- own scope and in its parent's pool.
local function limitsOf(blob)
  if not limitLists[blob] then
    local limits = { own = {}, pool = {}, zeros = {} }
    for i = 1, #blob / 64 do
      local kind, shared, window, most, refill, offset, change, nextOffset = struct.unpack('<dddddddd', blob, i * 64 - 63)
      limits[i] = {
        kind = kind, window = window, max = most, refill = refill, offset = offset, change = change, nextOffset = nextOffset,
      }
      table.insert(shared == 1 and limits.pool or limits.own, i)
      limits.zeros[i] = 0
    end
    limitLists[blob] = limits
  end
  return limitLists[blob]
end

local function readRequest(blob)
  local controls, quotas, limits, shape, path, parent, seq, ackedSeq, firstSeq, ackedAt, ownUntil, poolUntil,
    lag, probe, startStopped, heard, left, restore, doubt, report, held, spare, charges, asks, known, corrections, budgets
  controls, quotas, limits, shape, path, parent, holder, seq, ackedSeq, firstSeq, ackedAt, ownUntil, poolUntil,
    lease, lag, probe, startStopped, heard, left, restore, doubt, report, held, spare, charges, asks, known, corrections,
    budgets = cmsgpack.unpack(blob)
  req = {
    controls = controls, quotas = quotas, limits = limitsOf(limits), shape = shape, path = path, parent = parent,
    seq = seq, ackedSeq = ackedSeq, firstSeq = firstSeq, ackedAt = ackedAt, ownUntil = ownUntil, poolUntil = poolUntil,
    lag = lag, probe = probe, startStopped = startStopped, heard = heard, left = left, restore = restore,
    doubt = doubt, report = report, held = held, spare = spare, charges = charges, asks = asks,
    known = known or NONE, corrections = corrections, budgets = budgets,
  }
  ids, counters = idsOf(shape), {}
end

local function zeros() return { unpack(req.limits.zeros) } end
