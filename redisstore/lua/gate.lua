-- Reading controls: the standing orders for a key and those below it.
--
-- KEYS[2..]       the controls, from the trap down to the key
-- input.Controls  for each, its record as the caller last saw it, or ''

local STOP, DRAIN, START = 1, 2, 3

local function saveControl(key, control)
  local blob = pack(control)
  if control.expires == FOREVER then
    call('SET', key, blob)
  else
    call('SET', key, blob, 'PX', ttl(control.expires))
  end
  return blob
end

-- loadControl returns the nth control and its stored form, or nil. If the
-- caller knows a later one, Redis has forgotten it, and it is put back.
local function loadControl(n)
  local key, known = KEYS[n + 1], input.Controls[n]
  local blob = call('GET', key)
  local control = decode(blob, key)
  if known ~= '' and known ~= blob then
    local theirs = decode(known, key)
    if theirs.version > max(control and control.version or 0, header.wipedAt) and now < theirs.expires then
      control, blob = theirs, saveControl(key, theirs)
      events[#events + 1] = { Kind = EVENT_CHANGED, Path = control.path }
    end
  end
  if control and now < control.expires then return control, blob end
end

-- narrow returns gate g with the control of the next key down applied. A reset
-- further up outdates that control.
local function narrow(g, c, depth)
  local n = {}
  for field, value in pairs(g) do n[field] = value end
  n.resetAt = max(g.resetAt, c.resetAt)
  if c.runAt >= n.resetAt then
    if c.run == START then
      n.started = true
    elseif c.run == STOP then
      n.stopped = true
    elseif c.run == DRAIN then
      n.frozenAt = min(g.frozenAt, c.drainAt >= n.resetAt and c.drainAt or c.runAt)
    end
  end
  if c.pausedAt >= n.resetAt then
    n.pausedUntil, n.strikes = max(g.pausedUntil, c.pausedUntil), max(g.strikes, c.strikes)
    if c.strikes > 0 and g.probeRound == 0 then
      n.probeDepth, n.probeRound = depth, c.pausedUntil
    end
  end
  return n
end

-- loadGates returns the gate of the key, that of its parent, and the stored
-- form of each control.
local function loadGates()
  local own = { frozenAt = FOREVER, resetAt = 0, pausedUntil = 0, strikes = 0, probeDepth = 0, probeRound = 0 }
  local parent, blobs = own, {}
  for n = 1, #input.Controls do
    parent = own
    local control, blob = loadControl(n)
    if control then own = narrow(own, control, n - 1) end
    blobs[n] = blob or ''
  end
  return own, #blobs == 1 and own or parent, blobs
end
