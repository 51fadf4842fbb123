-- Records one gateway's part of some meters, and grants or refuses its new requests, in a single atomic step.
--
-- KEYS: the meters. Each is a hash with a lease for each gateway: its amount, and when the first and the last of that
--       will be released. A gateway states its whole amount each time, so nothing is lost or counted twice.
--       A budget's hash has the field `spent` too, which usage/write.lua keeps, along with the key's life.
-- ARGV: the gateway's id; then, as JSON, [amount, first, last] for each meter; and for each request its quotas, each
--       [meter's number, amount, room needed, limit, life, number of the meter that it is part of or 0]; then the
--       percentage that such a part may have. Times are in ms from now.
-- Returns for each meter the other gateways' [amount, first, last], 1 if this one had a lease, else 0, and what is
-- spent; and for each request 0, or the number of the quota that does not fit. It is one string of JSON, since the
-- client parses nested replies a line at a time, in Python.
local id, stated, requests, percent = ARGV[1], cjson.decode(ARGV[2]), cjson.decode(ARGV[3]), tonumber(ARGV[4])
local OVERDUE_MS = 2000  -- a gateway that is alive has stated a release by then; a dead one's all comes at the end
local clock = redis.call('TIME')  -- Redis's own, since the gateways' clocks may differ
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)

local others = {}
for number, key in ipairs(KEYS) do
  local sum, first, last, known, spent = 0, nil, 0, 0, 0
  local fields = redis.call('HGETALL', key)
  for i = 1, #fields, 2 do
    if fields[i] == 'spent' then
      spent = tonumber(fields[i + 1])
    else
      local amount, begins, ends = string.match(fields[i + 1], '(%d+) (%d+) (%d+)')
      begins, ends = begins - now, ends - now
      begins = begins < -OVERDUE_MS and ends or math.max(0, begins)
      if ends <= 0 then
        redis.call('HDEL', key, fields[i])
      elseif fields[i] == id then
        known = 1
      else
        sum, first, last = sum + amount, math.min(first or begins, begins), math.max(last, ends)
      end
    end
  end
  others[number] = {sum, first or 0, last, known, spent}
end

local function total(number)
  return others[number][1] + others[number][5] + stated[number][1]
end

local function fits(quota)  -- as `QuotaRequest.fits`
  local held, room, limit, whole = total(quota[1]), quota[3], quota[4], quota[6]
  if whole > 0 then
    limit = math.max(room, math.floor((limit - math.max(0, total(whole) - held)) * percent / 100))
  end
  return held + room <= limit
end

local outcomes = {}
for number, quotas in ipairs(requests) do
  outcomes[number] = 0
  for index, quota in ipairs(quotas) do
    if not fits(quota) then
      outcomes[number] = index
      break
    end
  end
  for _, quota in ipairs(outcomes[number] == 0 and quotas or {}) do
    local own = stated[quota[1]]
    if quota[2] > 0 then
      own[1], own[2], own[3] = own[1] + quota[2], own[1] > 0 and own[2] or quota[5], math.max(own[3], quota[5])
    end
  end
end

for number, key in ipairs(KEYS) do
  local own = stated[number]
  if own[1] > 0 then
    redis.call('HSET', key, id, string.format('%d %d %d', own[1], now + own[2], now + own[3]))
    if others[number][5] == 0 then
      redis.call('PEXPIRE', key, math.max(own[3], others[number][3], 1))
    end
  else
    redis.call('HDEL', key, id)
  end
end

local reply = {}
for number, other in ipairs(others) do
  reply[number] = string.format('[%d,%d,%d,%d,%d]', unpack(other))  -- cjson would round large numbers
end
return '[[' .. table.concat(reply, ',') .. '],[' .. table.concat(outcomes, ',') .. ']]'
