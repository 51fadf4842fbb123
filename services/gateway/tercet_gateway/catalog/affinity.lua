-- Stores versions by conversations' keys, and then looks some up. As in affinity.py, there are two generations.
-- KEYS: their hashes. ARGV: the most keys in one, their life in ms, how many are stored; those, each with its version;
-- and the keys to look up. The field "" of a hash is the number of its generation.
local most, life, stored = tonumber(ARGV[1]), ARGV[2], tonumber(ARGV[3])
local function generation(key) return tonumber(redis.call("HGET", key, "") or 0) end

local newer, older = KEYS[1], KEYS[2]
if generation(older) > generation(newer) then newer, older = older, newer end
if stored > 0 then
  -- A Redis that is full still answers the lookups.
  if redis.call("HLEN", newer) >= most then
    redis.pcall("UNLINK", older)
    redis.pcall("HSET", older, "", generation(newer) + 1)
    newer, older = older, newer
  end
  for at = 4, 2 + 2 * stored, 2 do redis.pcall("HSET", newer, ARGV[at], ARGV[at + 1]) end
  redis.pcall("PEXPIRE", newer, life)
end

local found = {}
for at = 4 + 2 * stored, #ARGV do
  found[#found + 1] = redis.call("HGET", newer, ARGV[at]) or redis.call("HGET", older, ARGV[at]) or ""
end
return found
