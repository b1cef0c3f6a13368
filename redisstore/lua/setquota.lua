-- Sets or removes one balance.
--
-- KEYS[2]  the quotas of a key
-- input    ID of the limit; Amount; Token, which makes a resent command do nothing
-- Reply    an empty array

local quota = decode(call('HGET', KEYS[2], input.ID), KEYS[2])
if input.Amount == -FOREVER then
  call('HDEL', KEYS[2], input.ID)
elseif not (quota and quota.token == input.Token) then
  call('HSET', KEYS[2], input.ID, pack({ v = FORMAT, balance = input.Amount, setAt = now, token = input.Token }))
end
return {}
