-- The calls of store.py. ARGV is the keys' prefix, a JSON object with `call` and its arguments, and then a write's bytes.
-- docs/stored.md lists the keys. A record's own fields start with a dot.
local prefix, a = ARGV[1], cjson.decode(ARGV[2])
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local expiries, sizes, totals = prefix .. 'stored-expiries', prefix .. 'stored-sizes', prefix .. 'stored-bytes'
local MOST_SCANNED = 2000 -- of the jobs that wait, in one claim
local SPARE_PART = 0.2 -- of Redis's maxmemory, left for admission

local function record(key) return prefix .. 'stored:' .. key end
local function entries(key) return prefix .. 'stored-entries:' .. key end
local function kind(key) return string.match(key, '^[^:]+') end
local function jobs(key) return prefix .. 'jobs:' .. kind(key) end
local function index(key, owner) return prefix .. 'stored-index:' .. kind(key) .. ':' .. owner end
local function whole(number) return string.format('%.0f', number) end

local function size_and_owner(key)
  local size, owner = string.match(redis.call('HGET', sizes, key) or '', '^(%d+) (.*)$')
  return tonumber(size) or 0, owner
end

local function count(owner, growth)
  for _, name in ipairs({owner, ''}) do
    if redis.call('HINCRBY', totals, name, whole(growth)) == 0 then redis.call('HDEL', totals, name) end
  end
end

local function remove(key)
  local size, owner = size_and_owner(key)
  if owner then
    count(owner, -size)
    redis.call('ZREM', index(key, owner), key)
  end
  redis.call('UNLINK', record(key), entries(key))
  redis.call('HDEL', sizes, key)
  redis.call('ZREM', expiries, key)
  redis.call('ZREM', jobs(key), key)
end

local function sweep()
  for _, key in ipairs(redis.call('ZRANGEBYSCORE', expiries, '-inf', whole(now), 'LIMIT', 0, 200)) do remove(key) end
end

local function outlast(name, ttl)
  if redis.call('PTTL', name) < ttl then redis.call('PEXPIRE', name, ttl) end
end

local function expire(key, ttl)
  local _, owner = size_and_owner(key)
  redis.call('ZADD', expiries, whole(now + ttl), key)
  redis.call('PEXPIRE', record(key), ttl)
  redis.call('PEXPIRE', entries(key), ttl)
  outlast(index(key, owner), ttl)
  outlast(jobs(key), ttl)
end

local function is_running(key) return redis.call('ZSCORE', jobs(key), key) and true end
local function is_cancelled(key) return redis.call('HEXISTS', record(key), '.cancelled') end
local function is_own() return redis.call('HGET', record(a.key), '.owner') == a.owner end
local function holds(key, token) return redis.call('HGET', record(key), '.token') == token end

local function exceeded(owner, growth)
  if (tonumber(redis.call('HGET', totals, owner)) or 0) + growth > a.most_each then return 'owner' end
  if (tonumber(redis.call('HGET', totals, '')) or 0) + growth > a.most then return 'all' end
  local info = redis.call('INFO', 'memory')
  local used, most = tonumber(string.match(info, 'used_memory:(%d+)')), tonumber(string.match(info, 'maxmemory:(%d+)'))
  if most > 0 and used + growth > most * (1 - SPARE_PART) then return 'redis' end
end

local calls = {}

function calls.write()
  sweep()
  local key, first_entry = a.key, 3 + #a.fields
  if a.job then
    if not (holds(a.job, a.token) and (a.ends or is_running(a.job))) then return 'lost' end
    if is_cancelled(a.job) == 1 and not a.despite_cancel then return 'cancelled' end
  end
  local found = redis.call('HGET', record(key), '.owner')
  local owner, length = found or a.owner, redis.call('LLEN', entries(key))
  if a.expects and a.expects ~= length then return 'lost' end
  local last_entry = length == a.at and #ARGV or 0
  if owner == '' or (#ARGV >= first_entry and length ~= a.at and length <= a.at + #ARGV - first_entry) then return 'lost' end
  local growth = found and 0 or a.record_bytes
  for number = first_entry, last_entry do growth = growth + a.entry_bytes + #ARGV[number] end
  for number, name in ipairs(a.fields) do growth = growth + #ARGV[2 + number] - redis.call('HSTRLEN', record(key), name) end
  local limit = growth > 0 and not a.despite_limits and exceeded(owner, growth)
  if limit then return limit end

  if not found then
    redis.call('HSET', record(key), '.owner', owner, '.version', a.version)
    redis.call('ZADD', index(key, owner), 0, key)
    if a.starts then
      redis.call('HSET', record(key), '.token', a.starts)
      redis.call('ZADD', jobs(key), whole(now + (a.starts == '' and 0 or a.life)), key)
    end
  end
  for number, name in ipairs(a.fields) do
    local value = ARGV[2 + number]
    if value == '' then redis.call('HDEL', record(key), name) else redis.call('HSET', record(key), name, value) end
  end
  for number = first_entry, last_entry do redis.call('RPUSH', entries(key), ARGV[number]) end
  redis.call('HSET', sizes, key, whole(size_and_owner(key) + growth) .. ' ' .. owner)
  count(owner, growth)
  expire(key, a.ttl)
  for _, kept in ipairs(a.keeps) do
    local left = redis.call('PTTL', record(kept))
    if left > 0 and left < a.ttl then expire(kept, a.ttl) end
  end
  for _, name in ipairs({expiries, sizes, totals}) do outlast(name, a.ttl) end
  if a.ends then redis.call('ZREM', jobs(key), key) end
  return {}
end

function calls.read()
  if not is_own() then return {} end
  if tonumber(redis.call('HGET', record(a.key), '.version')) > a.version then return 'version' end
  return {
    #a.fields > 0 and redis.call('HMGET', record(a.key), unpack(a.fields)) or {},
    a.count > 0 and redis.call('LRANGE', entries(a.key), a.start, a.start + a.count - 1) or {},
    redis.call('LLEN', entries(a.key)),
    is_running(a.key) and 1 or 0,
    is_cancelled(a.key),
  }
end

function calls.delete()
  if is_own() then remove(a.key) end
  return {}
end

function calls.cancel()
  if is_own() and is_running(a.key) then redis.call('HSET', record(a.key), '.cancelled', 1) end
  return {}
end

function calls.page()
  sweep()
  local command, first, last = 'ZRANGEBYLEX', '-', '+'
  if a.newest_first then command, first, last = 'ZREVRANGEBYLEX', '+', '-' end
  return redis.call(command, index(a.kind, a.owner), a.after and '(' .. a.after or first, last, 'LIMIT', 0, a.count)
end

function calls.claim()
  sweep()
  local claimed, held = {}, {}
  for _, key in ipairs(a.most_each > 0 and redis.call('ZRANGEBYSCORE', jobs(a.kind), whole(now + 1), '+inf') or {}) do
    local _, owner = size_and_owner(key)
    held[owner or ''] = (held[owner or ''] or 0) + 1
  end
  for _, key in ipairs(redis.call('ZRANGEBYSCORE', jobs(a.kind), '-inf', whole(now), 'LIMIT', 0, MOST_SCANNED)) do
    if #claimed == a.count then break end
    local own = redis.call('HMGET', record(key), '.owner', '.version', '.cancelled')
    if not own[1] then
      remove(key)
    elseif tonumber(own[2]) <= a.version and (a.most_each == 0 or own[3] or (held[own[1]] or 0) < a.most_each) then
      held[own[1]] = (held[own[1]] or 0) + 1
      redis.call('HSET', record(key), '.token', a.token)
      redis.call('ZADD', jobs(key), whole(now + a.life), key)
      claimed[#claimed + 1] = {key, own[1]}
    end
  end
  return claimed
end

function calls.renew()
  if not (holds(a.key, a.token) and is_running(a.key)) then return 'lost' end
  redis.call('ZADD', jobs(a.key), whole(now + a.life), a.key)
  return {is_cancelled(a.key)}
end

function calls.stored_bytes()
  sweep()
  return {tonumber(redis.call('HGET', totals, '')) or 0}
end

return calls[a.call]()
