-- Runs a batch of operations in order, as `_counters/table.py` does in memory.
-- `script.py` puts the algorithms' files above this one, each as a function in `definitions`.
--
-- KEYS     Each operation's counters, in order. A counter may repeat.
-- ARGV[1]  The time in milliseconds, or empty for Redis's own clock.
-- ARGV[2]  A MessagePack array with each operation's kind, limit set number, cost and amounts.
-- ARGV[n]  The limit sets, each a MessagePack array of limits. A limit's `unit` says which of an
--          operation's amounts it counts, from 1.
--
-- With `IS_FULL`, the script runs although Redis is out of memory, and creates no key. A check that
-- needs a new one is unmetered. A last argument then has a byte for each operation: 1 if it will
-- pass all the same, and so is charged to the counters that exist.
--
-- It returns the time, each key's `used` and `reset_at` as packed integers, the operations that are
-- unmetered, and {operation, allowed, each wait} where a limit lacked room.
-- Operations are numbered from 0.
--
-- An algorithm's file is given `now`, and returns these functions:
--   prepare(limit)                 Optional. Notes on the limit what all of its counters share.
--   load(value, limit)             Returns a counter, or nil if the value is unreadable. The value
--                                  is false for a counter that does not exist.
--   test(counter, limit, amount)   Returns the wait, which is 0 if the amount fits now.
--   apply(counter, limit, amount)  Charges an amount that `test` has just found room for.
--   dump(counter, limit)           Returns the value and, as text, when it expires. With no expiry,
--                                  the value overwrites the start of the stored one.
-- After `test` or `apply`, the counter's `used` and `reset_at` are its reading.

local NEVER = -1
local KEYS, ARGV, call = KEYS, ARGV, redis.call

local passes_when_full = IS_FULL and table.remove(ARGV)
local now = tonumber(ARGV[1])
if not now then
  local time = call('TIME')
  now = time[1] * 1000 + math.floor(time[2] / 1000)
end

local algorithms, limit_sets = {}, {}
for n = 3, #ARGV do
  local limits = cmsgpack.unpack(ARGV[n])
  local units = 0
  for i = 1, #limits do
    local limit = limits[i]
    if limit.unit and limit.unit > units then units = limit.unit end
    local algorithm = algorithms[limit.algorithm] or definitions[limit.algorithm](now)
    algorithms[limit.algorithm], limit.algorithm = algorithm, algorithm
    if algorithm.prepare then algorithm.prepare(limit) end
  end
  limits.stride, limit_sets[n - 2] = 3 + units, limits
end

-- Each counter is read once, and then known by its index in `names`.
local index_of, indexes, names, count = {}, {}, {}, 0
for i = 1, #KEYS do
  local name = KEYS[i]
  local index = index_of[name]
  if not index then
    count = count + 1
    index, index_of[name], names[count] = count, count, name
  end
  indexes[i] = index
end
local values = count > 0 and call('MGET', unpack(names))

local operations = cmsgpack.unpack(ARGV[2])
local counters, charged_by, forgotten = {}, {}, {}
local readings, unmetered, refusals = {}, {}, {}
local at, number, first_key, filled = 1, 0, 0, 0
while operations[at] do
  local kind, limits, cost = operations[at], limit_sets[operations[at + 1]], operations[at + 2]
  local size, allowed, refusal = #limits, true, nil

  for n = 1, size do
    local limit, index = limits[n], indexes[first_key + n]
    local algorithm, counter = limit.algorithm, counters[index]
    if kind == 'reset' then
      counters[index], charged_by[index] = algorithm.load(false, limit), nil
      forgotten[index] = true
    else
      if not counter then
        counter = algorithm.load(values[index], limit)
        counters[index] = counter
      end
      if counter then
        local amount = limit.unit and operations[at + 2 + limit.unit] or cost > 0 and limit.cost or cost
        local wait = algorithm.test(counter, limit, amount > 0 and amount or 1)
        if wait > 0 or amount > limit.capacity then
          if not refusal then
            refusal = {number, 1}
            for i = 1, size do refusal[i + 2] = 0 end
            refusals[#refusals + 1] = refusal
          end
          refusal[n + 2] = amount > limit.capacity and NEVER or wait
          if not limit.shadow then refusal[2], allowed = 0, false end
        end
      elseif not limit.shadow then -- The value is damaged, or from a newer release. It is kept.
        unmetered[#unmetered + 1], allowed = number, false
      end
    end
  end

  local charging = allowed and kind == 'check'
  if IS_FULL and charging then
    for n = 1, size do
      if not (values[indexes[first_key + n]] or limits[n].shadow) then
        unmetered[#unmetered + 1], charging = number, passes_when_full:byte(number + 1) == 1
        break
      end
    end
  end
  for n = 1, size do
    local limit, index = limits[n], indexes[first_key + n]
    local counter = counters[index]
    -- In a check that is allowed, only a shadow limit can lack room or be unreadable.
    if charging and counter and not (refusal and refusal[n + 2] ~= 0) then
      local amount = limit.unit and operations[at + 2 + limit.unit] or limit.cost or cost
      if amount > 0 then
        limit.algorithm.apply(counter, limit, amount)
        charged_by[index] = limit
      end
    end
    readings[filled + 1] = counter and counter.used or 0
    readings[filled + 2] = counter and counter.reset_at or now
    filled = filled + 2
  end
  at, number, first_key = at + limits.stride, number + 1, first_key + size
end

-- Each changed counter is written once. Nothing above wrote, so an error there charged nothing.
for index = 1, count do
  local limit = charged_by[index]
  if limit and (values[index] or not IS_FULL) then
    local value, expires_at = limit.algorithm.dump(counters[index], limit)
    if expires_at then
      call('SET', names[index], value, 'PXAT', expires_at)
    else
      call('SETRANGE', names[index], '0', value)
    end
  elseif forgotten[index] and values[index] then
    -- An expiry in the past deletes the key, and needs no command that a check does not.
    call('SET', names[index], '', 'PXAT', '1')
  end
end

return {now, struct.pack('<' .. string.rep('i8', filled), unpack(readings)), unmetered, refusals}
