-- Usage that ends at known times. Mirrors ledger/window.go.

local SLIDING, INTERVAL, FIXED, ALIGNED, REFILL, BUCKET, CONCURRENCY, QUOTA, LEARNED = 1, 2, 3, 4, 5, 6, 7, 8, 9
local LONGEST_WAIT = FOREVER / 2
local EXACT_ENTRIES, TIME_SLICES = 128, 256

-- The stored log is packed pairs of doubles: when an amount ends, and the amount.
-- Entries lo..hi are live. Only those from cut on are unpacked, to be changed
-- (the end at changed[i], the amount at changed[-i]), so a long log costs
-- little more than a short one.
local ENTRY, ENTRY_SIZE = '<dd', 16

local function entry(c, i)
  if i >= c.cut then return c.changed[i], c.changed[-i] end
  return struct.unpack(ENTRY, c.log, (i - 1) * ENTRY_SIZE + 1)
end

local function setEntry(c, i, ends, amount)
  local changed = c.changed or {}
  for j = c.cut - 1, i + 1, -1 do changed[j], changed[-j] = entry(c, j) end
  changed[i], changed[-i] = ends, amount
  c.changed, c.cut, c.cursor = changed, min(c.cut, i), false
end

local function lastEntry(c)
  if c.hi >= c.lo then return entry(c, c.hi) end
end

local function periodic(c) return c.kind == FIXED or c.kind == REFILL end

local function boundary(c, t)
  local window = c.window
  local b = t - math.fmod(t + c.offset, window) + window
  if t < c.change and b < c.change + max(0, c.nextOffset - c.offset) then return min(b, c.change) end
  t = max(t, c.change - 1)
  return t - math.fmod(t + c.nextOffset, window) + window
end

-- chargeEnds is when a charge made at t stops counting.
local function chargeEnds(c, t)
  if c.kind == ALIGNED then
    return boundary(c, t - header.offset) + header.offset + c.lag
  end
  local last = periodic(c) and lastEntry(c)
  if last and t < last then
    if c.kind == FIXED then return last end
    return max(last, (c.dryAt > 0 and min(t, c.dryAt) or t) + c.window)
  end
  return t + c.window
end

local function inPastPeriod(c, t)
  if c.kind == ALIGNED then return chargeEnds(c, t) < chargeEnds(c, now) end
  return periodic(c) and (t < c.closed or chargeEnds(c, t) <= now)
end

local Window = {}

function Window.empty(c)
  c.log, c.total, c.closed, c.dryAt, c.lo, c.hi, c.cut = '', 0, 0, 0, 1, 0, 1
end

function Window.load(c, blob, at)
  c.total, c.closed, c.dryAt, c.log, at = struct.unpack('<dddI4c0', blob, at)
  c.lo, c.hi, c.cut = 1, #c.log / ENTRY_SIZE, #c.log / ENTRY_SIZE + 1
  if c.kind == ALIGNED then c.offset, c.change, c.nextOffset, at = struct.unpack('<ddd', blob, at) end
  return at
end

function Window.dump(c)
  local log = c.log:sub((c.lo - 1) * ENTRY_SIZE + 1, (c.cut - 1) * ENTRY_SIZE)
  local from = max(c.lo, c.cut)
  if from <= c.hi then
    local parts = { log, '' }
    for i = from, c.hi do parts[i - from + 2] = struct.pack(ENTRY, c.changed[i], c.changed[-i]) end
    log = table.concat(parts)
  end
  local format = c.kind == ALIGNED and '<dddI4c0ddd' or '<dddI4c0'
  return struct.pack(format, c.total, c.closed, c.dryAt, #log, log, c.offset, c.change, c.nextOffset)
end

function Window.age(c)
  while c.lo <= c.hi do
    local ends, amount = entry(c, c.lo)
    if ends > c.frozen then break end
    if periodic(c) then c.closed, c.dryAt = ends, 0 end
    c.total, c.lo, c.cursor = c.total - amount, c.lo + 1, false
  end
end

function Window.used(c) return c.total end

function Window.charge(c, at, n)
  if at < c.closed then return end
  local ends = chargeEnds(c, at)
  c.total = c.total + n
  local i, before, amount = c.hi + 1, lastEntry(c)
  if periodic(c) and before and at < before then return setEntry(c, c.hi, ends, amount + n) end
  while before and before >= ends do
    i, before = i - 1, nil
    if i > c.lo then before, amount = entry(c, i - 1) end
  end
  local width = c.hi - c.lo + 1 >= EXACT_ENTRIES and floor(c.window / TIME_SLICES) + 1 or 1
  local slice = ends - math.fmod(ends, width)
  if i <= c.hi then
    local after, more = entry(c, i)
    if after < slice + width then return setEntry(c, i, after, more + n) end
  end
  if before and before >= slice then return setEntry(c, i - 1, ends, amount + n) end
  for j = c.hi, i, -1 do setEntry(c, j + 1, entry(c, j)) end
  setEntry(c, i, ends, n)
  c.hi = c.hi + 1
end

function Window.refund(c, at, n)
  local from = periodic(c) and c.frozen + 1 or chargeEnds(c, at)
  if at < c.closed or from <= c.frozen then return end
  for i = c.lo, c.hi do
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
  local i, sum = c.cursor or c.lo - 1, c.cursor and c.sum or 0
  local ends, n
  while sum >= amount do
    ends, n = entry(c, i)
    i, sum = i - 1, sum - n
  end
  while sum < amount do
    ends, n = entry(c, i + 1)
    i, sum = i + 1, sum + n
  end
  c.cursor, c.sum = i, sum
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
