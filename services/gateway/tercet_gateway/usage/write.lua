-- Runs the commands of one batch of usage, unless they have been run, in a single atomic step.
--
-- KEYS: the writer's mark; the periods that the batch has a part in; then the other keys that it changes.
-- ARGV: the batch's number; the mark's life in ms; the number of periods; and as JSON the commands, each
--       [name, key's number, arguments...].
-- Returns the tokens that are spent in each period.
if tonumber(ARGV[1]) > tonumber(redis.call('HGET', KEYS[1], 'batch') or 0) then
  redis.call('HSET', KEYS[1], 'batch', ARGV[1])  -- first, so that a command which fails cannot double those before it
  redis.call('PEXPIRE', KEYS[1], ARGV[2])
  for _, command in ipairs(cjson.decode(ARGV[4])) do
    command[2] = KEYS[command[2]]
    redis.call(unpack(command))
  end
end

local spent = {}
for number = 1, tonumber(ARGV[3]) do
  spent[number] = redis.call('HGET', KEYS[number + 1], 'spent') or '0'
end
return spent
