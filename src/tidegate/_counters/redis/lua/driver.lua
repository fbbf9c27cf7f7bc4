-- Runs a batch of operations in order, as `_counters/table.py` does in memory.
-- `script.py` puts the other files above this one, each as a function: `definitions` makes
-- an algorithm, and `reservations` runs every kind of operation but a check and a peek.
--
-- KEYS     Each operation's counters, in order, and then any keys that `reservations` needs for it.
--          A key may repeat.
-- ARGV[1]  The time in milliseconds, or empty for Redis's own clock.
-- ARGV[2]  A MessagePack array with each operation's kind, limit set number, cost and amounts, and
--          then any fields that its quotas and `reservations` need.
-- ARGV[n]  The limit sets, each with one limit after another, packed as `LIMIT`. A limit's `unit`
--          says which of an operation's amounts it counts, from 1. One with a period is followed
--          by a `PERIOD`: its name, the anchor, and a quota's `overage` and `takes_credits`.
--
-- With `IS_FULL`, the script runs although Redis is out of memory, and creates no key. A check that
-- needs a new one is unmetered. A last argument then has a byte for each operation: 1 if it will
-- pass all the same, and so is charged to the counters that exist.
--
-- It packs pairs of integers: 0 and the time, and then each counter's `used` and `reset_at`. If the
-- batch was all plain passes, that string is the reply, which Redis sends sooner than a list.
-- Otherwise it is first in a list. There follow the operations that are unmetered, {operation,
-- allowed, each wait} where a limit lacked room, the packed adjustments and changes of estimates,
-- the packed uses and accounts of quotas, and any command that the ACL forbids.
-- Operations are numbered from 0.
--
-- An algorithm's file is given `now`, and returns a table of these:
--   adds_up                        Optional. True if `load` gives the reading, so that no `test` is
--                                  needed for a refund, or for an amount that fits in the size.
--   prepare(limit)                 Optional. Notes on the limit what all of its counters share.
--   load(value, limit, name)       Returns a counter, or nil if the value is unreadable. The value
--                                  is false for a counter that does not exist.
--   test(counter, limit, amount)   Returns the wait, which is 0 if the amount fits now.
--   apply(counter, limit, amount)  Charges an amount, just after a `test`.
--   refund(counter, limit, amount, charged_at)
--                                  Gives back what is still held of a charge, just after a `test`.
--                                  It returns whether the counter has changed.
--   dump(counter, limit)           Returns the value and, as text, when it expires. With no expiry,
--                                  the value overwrites the start of the stored one.
-- After `test`, `apply` or `refund`, the counter's `used` and `reset_at` are its reading.
-- `quota.lua` has these functions only after its `bind`.

local NEVER, LIMIT, PERIOD = -1, '<ssdddHBBB', '<sdBB'
local KEYS, ARGV, call, unpack = KEYS, ARGV, redis.call, unpack

local passes_when_full = IS_FULL and table.remove(ARGV)
local now = ARGV[1] ~= '' and tonumber(ARGV[1])
if not now then
  local time = call('TIME')
  local microseconds = time[2] + 0
  now = time[1] * 1000 + (microseconds - microseconds % 1000) / 1000
end

local algorithms, limit_sets = {}, {nil}
for n = 3, #ARGV do
  local packed, units, at = ARGV[n], 0, 1
  local limits = {nil, nil, nil, nil, stride = 3, adds_up = not IS_FULL}
  while at < #packed do
    local name, id, size, window_ms, capacity, cost, unit, shadow, wide, next_at =
      struct.unpack(LIMIT, packed, at)
    at = next_at
    local algorithm = algorithms[name] or definitions(name, now)
    local limit = {
      algorithm = algorithm, id = id, size = size, window_ms = window_ms, capacity = capacity,
      cost = cost > 0 and cost, unit = unit > 0 and unit, shadow = shadow > 0, wide = wide > 0,
    }
    if name == 'calendar' or name == 'quota' then
      local overage, credits
      limit.period, limit.anchor, overage, credits, at = struct.unpack(PERIOD, packed, at)
      limit.allows_overage, limit.takes_credits = overage > 0, credits > 0
      if name == 'quota' then
        limits.quotas = limits.quotas or {}
        table.insert(limits.quotas, #limits + 1)
      end
    end
    if algorithm.prepare then algorithm.prepare(limit) end
    -- `charge_usual` needs the quotas to come last.
    if not algorithm.adds_up or (limits.quotas and name ~= 'quota') then limits.adds_up = false end
    if unit > units then units, limits.stride = unit, 3 + unit end
    algorithms[name], limits[#limits + 1] = algorithm, limit
  end
  if limits.quotas then
    limits.billing_offset, limits.stride = limits.stride, limits.stride + 3 + #limits.quotas
    limits.plain_count = #limits - #limits.quotas
  end
  limit_sets[n - 2] = limits
end

-- Unpacking nothing gives a table its whole size at once, which is much quicker than growing it.
local key_count, unmetered, refusals = #KEYS, {}, {}
local indexes, readings = {unpack(refusals, 1, key_count)}, {unpack(refusals, 1, 2 * key_count)}

-- Each key is read once, and then known by its index in `names`.
local names, index_of, count = KEYS, {}, 0
if #ARGV == 3 and key_count == #limit_sets[1] then -- One operation's keys can't repeat.
  count = key_count
  for i = 1, count do indexes[i] = i end
end
for i = count + 1, key_count do
  local name = names[i]
  local index = index_of[name]
  if not index then
    count = count + 1
    index, index_of[name], names[count] = count, count, name
  end
  indexes[i] = index
end
local values = count > 0 and call('MGET', unpack(names, 1, count))

local operations = cmsgpack.unpack(ARGV[2])
local counters, charged_by = {unpack(refusals, 1, count)}, {unpack(refusals, 1, count)}
local at, number, first_key, filled = 1, 0, 0, 0
local amounts, quotas, others, batch = {0, 0, 0, 0}, algorithms.quota, nil, nil

while operations[at] do
  local kind, limits, cost = operations[at], limit_sets[operations[at + 1]], operations[at + 2]
  local size, charging = #limits, kind == 'check'
  if not batch and (limits.quotas or not (charging or kind == 'peek')) then
    batch = { -- This is what the other files need, and plain checks do without.
      operations = operations, indexes = indexes, names = names, values = values,
      counters = counters, charged_by = charged_by, readings = readings, unmetered = unmetered,
      refusals = refusals, passes_when_full = passes_when_full,
    }
    if quotas then quotas.attach(batch) end
  end

  -- The usual check, which every limit has room for, is found by adding and needs no `test`.
  local is_usual, plain = charging and limits.adds_up, limits.plain_count or size
  for n = 1, is_usual and plain or 0 do
    local limit, index = limits[n], indexes[first_key + n]
    local counter, amount = counters[index], limit.cost or cost
    if not counter then
      counter = limit.algorithm.load(values[index], limit)
      counters[index] = counter
    end
    if limit.unit then amount = operations[at + 2 + limit.unit] end
    if not counter or amount == 0 or counter.used + amount > limit.size then
      is_usual = false
      break
    end
    amounts[n] = amount
  end
  if plain < size and kind ~= 'sync' then
    is_usual = is_usual
      and quotas.charge_usual(number, limits, at, first_key + plain, filled + 2 * plain)
    if not is_usual then quotas.bind(number, limits, at, first_key) end
  end

  if is_usual then
    for n = 1, plain do
      local limit, index = limits[n], indexes[first_key + n]
      local counter = counters[index]
      limit.algorithm.apply(counter, limit, amounts[n])
      filled = filled + 2
      charged_by[index] = limit
      readings[filled - 1] = counter.used
      readings[filled] = counter.reset_at
    end
    at, first_key, filled = at + limits.stride, first_key + size, filled + 2 * (size - plain)
  elseif charging or kind == 'peek' then
    local refusal
    for n = 1, size do
      local limit, index = limits[n], indexes[first_key + n]
      local algorithm, counter = limit.algorithm, counters[index]
      if not counter then
        counter = algorithm.load(values[index], limit, names[index])
        counters[index] = counter
      end
      if counter then
        local unit = limit.unit
        local amount = unit and operations[at + 2 + unit] or cost > 0 and limit.cost or cost
        local wait = algorithm.test(counter, limit, amount > 0 and amount or 1)
        if wait ~= 0 or amount > limit.capacity then
          if not refusal then
            refusal = {number, 1}
            for i = 1, size do refusal[i + 2] = 0 end
            refusals[#refusals + 1] = refusal
          end
          refusal[n + 2] = amount > limit.capacity and NEVER or wait
          if not limit.shadow then refusal[2], charging = 0, false end
        end
      elseif not limit.shadow then -- The value is damaged, or from a newer release. It is kept.
        unmetered[#unmetered + 1], charging = number, false
      end
    end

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
      if counter then
        -- In a check that is allowed, only a shadow limit can lack room.
        if charging and not (refusal and refusal[n + 2] ~= 0) then
          local unit = limit.unit
          local amount = unit and operations[at + 2 + unit] or limit.cost or cost
          if amount > 0 then
            limit.algorithm.apply(counter, limit, amount)
            charged_by[index] = limit
          end
        end
        readings[filled + 1], readings[filled + 2] = counter.used, counter.reset_at
      else
        readings[filled + 1], readings[filled + 2] = 0, now
      end
      filled = filled + 2
    end
    at, first_key = at + limits.stride, first_key + size
  elseif kind == 'sync' then
    quotas.sync(number, limits, at, first_key)
    at, first_key = at + limits.stride + 1, first_key + 1
  else
    others = others or reservations(now, batch)
    at, first_key, filled = others.run(number, kind, limits, at, first_key, filled)
  end
  number = number + 1
end

-- Each changed key is written once. Nothing above wrote, so an error there charged nothing.
for index = 1, count do
  local limit = charged_by[index]
  if limit and (values[index] or not IS_FULL) then
    local value, expires_at = limit.algorithm.dump(counters[index], limit)
    if expires_at then
      call('SET', names[index], value, 'PXAT', expires_at)
    else
      call('SETRANGE', names[index], '0', value)
    end
  end
end

local packed = struct.pack('<i8i8' .. string.rep('i8', filled), 0, now, unpack(readings, 1, filled))
if not (batch or unmetered[1] or refusals[1]) then return packed end
local slots = algorithms.concurrent
if slots then slots.write() end
local denied_command = slots and slots.denied_command
local adjustments, changes, uses, accounts = '', '', '', ''
if others then adjustments, changes = others.write() end
if quotas then uses, accounts = quotas.write(names) end
return {packed, unmetered, refusals, adjustments, changes, uses, accounts, denied_command or ''}
