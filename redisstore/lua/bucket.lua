-- What is missing from a token bucket. Mirrors ledger/bucket.go.

local function draining(c) return c.frozen < now end

local function bucketMeter()
  local Bucket = {}

  local function refilled(c, span) return span * c.refill / c.window end

  local function refillTime(c, tokens) return ceil(min(tokens * c.window / c.refill, LONGEST_WAIT)) end

  local function debtBy(c, t)
    if draining(c) then t = max(c.debtAt, min(t, c.frozen)) end
    if c.debt == 0 then return 0 end
    return max(0, c.debt - refilled(c, t - c.debtAt))
  end

  function Bucket.empty(c) c.debt, c.debtAt = 0, 0 end

  function Bucket.load(c, blob, at)
    c.debt, c.debtAt, c.refill, at = struct.unpack('<ddd', blob, at)
    return at
  end

  function Bucket.dump(c) return struct.pack('<ddd', c.debt, c.debtAt, c.refill) end

  function Bucket.used(c) return ceil(debtBy(c, now)) end

  function Bucket.charge(c, at, n)
    at = max(at, c.debtAt)
    c.debt, c.debtAt = debtBy(c, at) + n, at
  end

  function Bucket.refund(c, at, n, was)
    local back = min(n, was - refilled(c, max(0, now - at)))
    if back > 0 then c.debt = max(0, c.debt - back) end
  end

  function Bucket.wait(c, demand, most, lag)
    local need = c.held + demand
    if need > most then return max(1, lag + refillTime(c, debtBy(c, now + lag) + (need - most))) end
    if c.debt == 0 or draining(c) and Bucket.used(c) + need <= most then return 0 end
    return max(draining(c) and 1 or 0, c.debtAt + refillTime(c, c.debt + (need - most)) - now)
  end

  function Bucket.idleAt(c, t)
    if c.held > 0 then return t + refillTime(c, debtBy(c, t) + c.held) end
    return c.debtAt + refillTime(c, c.debt)
  end

  return Bucket
end
