-- Noticing that Redis has forgotten. The in-process store never does.

local receipt = input.Receipt

-- recreated reports whether the nth scope has gone before the time that the
-- holder was told.
local function recreated(v, n)
  return not v.was and v.scope.born >= receipt.At and now < receipt.Until[n]
end

-- checkMemory sets v.applied to the last request of the holder that the nth
-- scope has taken in, and reports whether that is less than it acknowledged.
local function checkMemory(v, n)
  v.applied = v.was and v.was.seq or receipt.Seq
  if receipt.Seq == 0 or header.wipedAt >= receipt.At then return false end
  local at = now
  if recreated(v, n) then
    v.applied, at = 0, v.scope.born
  elseif not v.was and now < receipt.At + input.Lease then
    v.applied = receipt.First - 1
  end
  if v.applied >= receipt.Seq then return false end
  if max(header.lostAt, v.scope.lostAt) <= receipt.At then
    v.scope.lostAt = at
    events[#events + 1] = { Kind = EVENT_LOST, Path = v.path }
  end
  return true
end

-- recoveryLeft is how much longer admissions wait for holders to report again:
-- a lease, or until anything lost would have stopped counting.
local function recoveryLeft(visits)
  local lostAt = max(header.lostAt, visits[1].scope.lostAt, visits[#visits].scope.lostAt)
  if now >= lostAt + input.Lease then return 0 end
  local memory = 0
  for _, c in ipairs(counters) do
    if c.kind == BUCKET then
      memory = max(memory, ceil(c.max * c.window / c.refill))
    elseif c.kind ~= LEARNED then
      memory = max(memory, c.window > 0 and c.window or FOREVER)
    end
  end
  return lostAt + min(input.Lease, memory > 0 and memory or FOREVER) - now
end
