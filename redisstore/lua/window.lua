-- Usage that ends at known times. Mirrors ledger/window.go.
--
-- A counter c is its stored record. c.x is what it needs during this script
-- only: frozen, lag, quota and the open log.

local SLIDING, FIXED, ALIGNED, REFILL, BUCKET, CONCURRENCY, QUOTA, LEARNED = 1, 3, 4, 5, 6, 7, 8, 9
local LONGEST_WAIT = FOREVER / 2
local EXACT_ENTRIES, TIME_SLICES = 128, 256

-- The stored log is packed pairs of doubles: when an amount ends, and the amount.
-- Entries lo..hi are live. Only those from cut on are unpacked, to be changed,
-- so a long log costs little more than a short one.
local ENTRY, ENTRY_SIZE = '<dd', 16

local function entry(c, i)
  local x = c.x
  if i >= x.cut then return x.ends[i], x.amounts[i] end
  return struct.unpack(ENTRY, c.log, (i - 1) * ENTRY_SIZE + 1)
end

local function setEntry(c, i, ends, amount)
  local x = c.x
  for j = x.cut - 1, i + 1, -1 do x.ends[j], x.amounts[j] = entry(c, j) end
  x.ends[i], x.amounts[i], x.cut, x.cursor = ends, amount, min(x.cut, i), nil
end

local function lastEntry(c)
  if c.x.hi >= c.x.lo then return entry(c, c.x.hi) end
end

local function periodic(c) return c.kind == FIXED or c.kind == REFILL end

local function boundary(c, t)
  local window, zone = c.window, c.zone
  local b = t - math.fmod(t + zone[1], window) + window
  if b < zone[2] then return b end
  t = max(t, zone[2] - 1)
  return t - math.fmod(t + zone[3], window) + window
end

-- chargeEnds is when a charge made at t stops counting.
local function chargeEnds(c, t)
  if c.kind == ALIGNED then
    return boundary(c, t - header.offset) + header.offset + c.x.lag
  end
  local last = periodic(c) and lastEntry(c)
  if last and t < last then
    if c.kind == FIXED then return last end
    return max(last, (c.dryAt > 0 and min(t, c.dryAt) or t) + c.window)
  end
  return t + c.window
end

local Window = {}

function Window.empty(c) c.log, c.total, c.closed, c.dryAt = '', 0, 0, 0 end

function Window.open(c)
  local x = c.x
  x.lo, x.hi, x.ends, x.amounts = 1, #c.log / ENTRY_SIZE, {}, {}
  x.cut = x.hi + 1
end

function Window.seal(c)
  local x = c.x
  if x.lo == 1 and x.cut > x.hi then return end
  local parts = { c.log:sub((x.lo - 1) * ENTRY_SIZE + 1, (x.cut - 1) * ENTRY_SIZE) }
  for i = max(x.lo, x.cut), x.hi do parts[#parts + 1] = struct.pack(ENTRY, x.ends[i], x.amounts[i]) end
  c.log = table.concat(parts)
end

function Window.age(c)
  local x = c.x
  while x.lo <= x.hi do
    local ends, amount = entry(c, x.lo)
    if ends > x.frozen then break end
    if periodic(c) then c.closed, c.dryAt = ends, 0 end
    c.total, x.lo, x.cursor = c.total - amount, x.lo + 1, nil
  end
end

function Window.used(c) return c.total end

function Window.charge(c, at, n)
  if at < c.closed then return end
  local x, ends = c.x, chargeEnds(c, at)
  c.total = c.total + n
  local i, before, amount = x.hi + 1, lastEntry(c)
  if periodic(c) and before and at < before then return setEntry(c, x.hi, ends, amount + n) end
  while before and before >= ends do
    i, before = i - 1, nil
    if i > x.lo then before, amount = entry(c, i - 1) end
  end
  local width = x.hi - x.lo + 1 >= EXACT_ENTRIES and floor(c.window / TIME_SLICES) + 1 or 1
  local slice = ends - math.fmod(ends, width)
  if i <= x.hi then
    local after, more = entry(c, i)
    if after < slice + width then return setEntry(c, i, after, more + n) end
  end
  if before and before >= slice then return setEntry(c, i - 1, ends, amount + n) end
  for j = x.hi, i, -1 do setEntry(c, j + 1, entry(c, j)) end
  setEntry(c, i, ends, n)
  x.hi = x.hi + 1
end

function Window.refund(c, at, n)
  local x = c.x
  local from = periodic(c) and x.frozen + 1 or chargeEnds(c, at)
  if at < c.closed or from <= x.frozen then return end
  for i = x.lo, x.hi do
    local ends, amount = entry(c, i)
    if ends >= from then
      local back = min(n, amount)
      setEntry(c, i, ends, amount - back)
      c.total, n = c.total - back, n - back
      if n == 0 then return end
    end
  end
end

-- freedAt is when amount will have ended. Successive asks need similar amounts,
-- so it carries on from the entry that it last reached.
local function freedAt(c, amount)
  local x = c.x
  local i, sum = x.cursor or x.lo - 1, x.cursor and x.sum or 0
  local ends, n
  while sum >= amount do
    ends, n = entry(c, i)
    i, sum = i - 1, sum - n
  end
  while sum < amount do
    ends, n = entry(c, i + 1)
    i, sum = i + 1, sum + n
  end
  x.cursor, x.sum = i, sum
  return ends
end

function Window.wait(c, demand, most, lag)
  local excess = c.total + c.held + demand - most
  if excess <= 0 then return 0 end
  local rounds = demand > most and floor((demand - 1) / most) or 0
  excess = excess - rounds * most
  local at = now
  if excess > c.total then
    at = chargeEnds(c, now + lag)
  elseif excess > 0 then
    at = freedAt(c, excess)
  end
  local wait = at - now
  if rounds > 0 then wait = (chargeEnds(c, at + lag) - now) + (rounds - 1) * (c.window + lag) end
  return max(1, min(wait, LONGEST_WAIT))
end

function Window.idleAt(c, t)
  return max(lastEntry(c) or 0, c.held > 0 and chargeEnds(c, t) or 0)
end
