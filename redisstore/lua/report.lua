-- Taking in what a holder reports. Mirrors ledger/report.go.

local function correct(v, c, at, from, to)
  local meter, quota = c.x.meter, c.x.quota
  if to > from then
    meter.charge(c, now, to - from)
    pay(quota, to - from)
  elseif to < from then
    if at >= c.born then
      meter.age(c)
      meter.refund(c, at, from - to, from)
    end
    if quota and at >= quota.setAt then pay(quota, to - from) end
    v.freed = true
  end
end

local function applyReport(v)
  local scope, was, applied = v.scope, v.was, v.applied
  local record = {
    v = FORMAT, path = v.pool and input.Key.Path or nil, seq = input.Seq, first = was and was.first or input.Seq,
    at = now, lease = input.Lease, resetAt = scope.resetAt, ids = ids, held = zeros(),
  }
  v.record = record
  local void = scope.floor
  if was then
    if was.resetAt < scope.resetAt then void = void + 1 end
    withdraw(scope, was)
    v.freed = input.Left
  end
  for _, i in ipairs(v.limits) do
    local c, held, charged = counters[i], input.Held[i], 0
    if was and was.arrived and was.seq > receipt.Seq and was.arrived[i] > 0 then
      correct(v, c, was.at, was.arrived[i], 0)
    end
    for _, charge in ipairs(input.Charges or NONE) do
      local n, at = charge.Cost[i], now - charge.Age
      if charge.Seq > applied and n > 0 then
        charged = charged + n
        if at >= void then c.x.meter.charge(c, at, n) end
      end
    end
    for _, fix in ipairs(input.Corrections or NONE) do
      if fix.Seq > applied then correct(v, c, fix.At, fix.From[i], fix.To[i]) end
    end
    c.held, record.held[i] = c.held + held, held
    if was then
      local released, quota = was.held[i] - charged - held, c.x.quota
      if quota and (released < 0 or was.at >= quota.setAt) then pay(quota, -released) end
      v.progress = v.progress or held < was.held[i]
      v.freed = v.freed or released > 0 and c.kind ~= CONCURRENCY and c.kind ~= LEARNED
    end
    if input.Heard and c.kind == LEARNED then c.heard = true end
  end
  for _, budget in ipairs(not v.pool and input.Budgets or NONE) do
    v.freed = Learned.observe(counters[budget.Limit + 1], budget) or v.freed
  end
end
