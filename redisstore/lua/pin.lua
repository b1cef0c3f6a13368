-- Keeps a scope from expiring while it is draining, as that would refill it,
-- and lets it expire again afterwards.
--
-- KEYS   after the controls: the scope and its index
-- Reply  an empty array

local scopeKey, indexKey = KEYS[#KEYS - 1], KEYS[#KEYS]
local scope = decode(call('HGET', scopeKey, 'scope'), scopeKey)
local draining = loadGates().frozenAt ~= FOREVER
for _, key in ipairs(scope and { scopeKey, indexKey } or {}) do
  if not draining then
    call('PEXPIRE', key, ttl(scope.expires))
  elseif now < scope.expires then
    call('PERSIST', key)
  end
end
return {}
