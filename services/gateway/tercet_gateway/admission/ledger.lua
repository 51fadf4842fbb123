-- Applies one gateway's changes to one model's leases, and rules on its new ones, in a single atomic step.
--
-- KEYS: the leases' expiry times (sorted set), their sizes and totals (hash), the gateways' expiry times (sorted set).
-- ARGV: gateway id, lease life in ms, most sequences, most prefill tokens; then four values for each lease: its id,
--       its sequences (0 ends it), its prefill tokens, and 1 if it is asking to be admitted.
-- Returns the number of live gateways, then a verdict for each lease: 0 held, 1 too many sequences, 2 too many tokens.
local expiries, sizes, gateways = KEYS[1], KEYS[2], KEYS[3]
local life, max_sequences, max_tokens = tonumber(ARGV[2]), tonumber(ARGV[3]), tonumber(ARGV[4])
local clock = redis.call('TIME')  -- Redis's own, since the gateways' clocks may differ
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)

if redis.call('EXISTS', expiries, sizes) < 2 then  -- one without the other (after an eviction, say) is worthless
  redis.call('DEL', expiries, sizes)
end
local sequences = tonumber(redis.call('HGET', sizes, 'sequences') or 0)
local tokens = tonumber(redis.call('HGET', sizes, 'tokens') or 0)

local function remove(id)
  local size = redis.call('HGET', sizes, id)
  if size then
    local its_sequences, its_tokens = string.match(size, '(%d+) (%d+)')
    sequences, tokens = sequences - its_sequences, tokens - its_tokens
    redis.call('HDEL', sizes, id)
  end
  redis.call('ZREM', expiries, id)
end

for _, id in ipairs(redis.call('ZRANGEBYSCORE', expiries, '-inf', now)) do
  remove(id)
end
redis.call('ZREMRANGEBYSCORE', gateways, '-inf', now)
redis.call('ZADD', gateways, now + life, ARGV[1])

local reply = {redis.call('ZCARD', gateways)}
for i = 5, #ARGV, 4 do
  local id, its_sequences, its_tokens, asking = ARGV[i], tonumber(ARGV[i + 1]), tonumber(ARGV[i + 2]), ARGV[i + 3] == '1'
  local verdict = 0
  remove(id)
  if asking and sequences + its_sequences > max_sequences then
    verdict = 1
  elseif asking and tokens >= max_tokens then
    verdict = 2
  elseif its_sequences > 0 then
    sequences, tokens = sequences + its_sequences, tokens + its_tokens
    redis.call('HSET', sizes, id, ARGV[i + 1] .. ' ' .. ARGV[i + 2])
    redis.call('ZADD', expiries, now + life, id)
  end
  reply[#reply + 1] = verdict
end

redis.call('HSET', sizes, 'sequences', string.format('%d', sequences), 'tokens', string.format('%d', tokens))
for _, key in ipairs(KEYS) do
  redis.call('PEXPIRE', key, 2 * life)
end
return reply
