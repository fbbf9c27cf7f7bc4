-- Runs resets and reservations, on the keys and counters of the driver's `batch`.
-- Its twin is `_core/reservations.py`, which explains a record and its charges.
--
-- After its counters, such an operation has the key of each one's reset mark, slots aside. One with
-- a reservation then has the key of its record, and the fields id, lease and prior charges.
-- A mark holds the number of the latest reset, and when the mark expires.
-- A record is a `HEAD`, with a version, the lease's end and the lease, and then its charges.
-- A `CHARGE` has a limit's id, the estimate, the last reset and a number of parts. Each `PART` that
-- follows has a time and an amount. In Lua, a charge is {estimate, last reset, time, amount, …}.

local NEVER, REFUSED, MAX_TOTAL = -1, -1, 2 ^ 53 - 1
local VERSION, CORRECTABLE_AFTER_LEASE_MS, MAX_REFUNDABLE_CHARGES = 1, 3600000, 8
local MARK, MARK_SIZE, ADJUSTMENT, CHANGE = '<I8I8', 16, '<i8i8i8i8', '<HBi8'
local HEAD, HEAD_SIZE, CHARGE, PART, PART_SIZE = '<BI6I4', 11, '<si8i8B', '<I6I8', 14
local CHARGE_OF_ONE_PART = '<si8i8BI6I8'
local call, format, max = redis.call, string.format, math.max
local pack, unpack_bytes, unpack = struct.pack, struct.unpack, unpack

local operations, indexes = batch.operations, batch.indexes
local names, values = batch.names, batch.values
local counters, charged_by, readings = batch.counters, batch.charged_by, batch.readings
-- What `write` has to do, by a key's index. An expiry of 0 deletes the key.
local emptied, adjustments, changes = {}, {}, {}
local expiries = {unpack(emptied, 1, #indexes)}
-- These belong to the running operation, and are in the order of its limits.
local charges, targets = {}, {}

local function counter_at(index, limit)
  local counter = counters[index] or limit.algorithm.load(values[index], limit, names[index])
  counters[index] = counter
  return counter
end

local function empty(index, limit)
  counters[index], charged_by[index], emptied[index] = limit.algorithm.load(false, limit), nil, true
end

local function last_reset(index)
  local value = values[index]
  if not value or #value ~= MARK_SIZE then return 0, 0 end
  local reset, expiry = struct.unpack(MARK, value)
  return expiry > now and reset or 0, expiry
end

-- Notes on a limit set where each limit's reset mark and the record are among an operation's keys.
local function lay_out(limits)
  local key, positions = #limits, {}
  for n, limit in ipairs(limits) do
    positions[limit.id] = n
    if limit.has_slots then
      limit.charge = pack(CHARGE, limit.id, 1, 0, 0)
    else
      key = key + 1
      limit.mark_key = key
    end
  end
  limits.positions, limits.record_key = positions, key + 1
end

-- Fills `charges`. Unless the record is ending, it returns the charges of other limits, as bytes.
local function read_charges(bytes, at, limits, is_ending)
  local positions, others, length = limits.positions, '', #bytes
  while at < length do
    local id, estimate, reset_number, parts, parts_at = unpack_bytes(CHARGE, bytes, at)
    local n, next_at = positions[id], parts_at + parts * PART_SIZE
    if n then
      local charge = {estimate, reset_number, nil, nil}
      for i = 3, 2 * parts + 1, 2 do
        charge[i], charge[i + 1], parts_at = unpack_bytes(PART, bytes, parts_at)
      end
      charges[n] = charge
    elseif not is_ending then
      others = others .. bytes:sub(at, next_at - 1)
    end
    at = next_at
  end
  return others
end

local function packed_charge(id, charge)
  local bytes = pack(CHARGE, id, charge[1], charge[2], #charge / 2 - 1)
  for i = 3, #charge, 2 do bytes = bytes .. pack(PART, charge[i], charge[i + 1]) end
  return bytes
end

local function reset(limits, first_key)
  for n, limit in ipairs(limits) do
    local index, mark = indexes[first_key + n], indexes[first_key + #limits + n]
    local counter = counter_at(index, limit)
    if counter then limit.algorithm.test(counter, limit, 1) end
    if counter and counter.used > 0 then
      local earlier, expiry = last_reset(mark)
      expiries[mark] = max(counter.reset_at, expiry)
      values[mark] = pack(MARK, max(now, earlier + 1), expiries[mark])
    end
    empty(index, limit)
  end
end

local function target_of(kind, limit, charge, at)
  if charge and charge[1] == REFUSED then return nil end
  if kind == 'cancel' then return charge and 0 end
  if limit.unit then return operations[at + 2 + limit.unit] end
  if kind == 'reserve' then return limit.has_slots and 1 or limit.cost or operations[at + 2] end
  return limit.has_slots and charge and kind ~= 'amend' and 1 or nil
end

local function wait_for(counter, limit, target, charge)
  local more = target and (charge and target - charge[1] or target > 0 and target or 1) or 0
  local wait = limit.algorithm.test(counter, limit, more > 0 and more or 1)
  if more <= 0 then return 0 end
  return target > limit.capacity and NEVER or wait
end

local function correct(index, limit, charge, target)
  local algorithm, counter = limit.algorithm, counters[index]
  if algorithm.correct then -- A quota has parts of its own.
    if algorithm.correct(counter, limit, charge, target, MAX_REFUNDABLE_CHARGES) then
      charged_by[index] = limit
    end
    return
  end
  local more, last = target - charge[1], #charge
  charge[1] = target
  if more > 0 then
    if more > MAX_TOTAL - counter.used then more = MAX_TOTAL - counter.used end
    if more == 0 then return end
    algorithm.apply(counter, limit, more)
    charged_by[index], charge[last + 1], charge[last + 2] = limit, now, more
    if last > 2 * MAX_REFUNDABLE_CHARGES then
      table.remove(charge, 3)
      table.remove(charge, 3)
    end
    return
  end
  local surplus = -more
  while surplus > 0 and last > 2 do
    local charged_at, amount = charge[last - 1], charge[last]
    if amount > surplus then
      charge[last], amount = amount - surplus, surplus
    else
      charge[last - 1], charge[last], last = nil, nil, last - 2
    end
    surplus = surplus - amount
    if counter.used > 0 and algorithm.refund(counter, limit, amount, charged_at) then
      charged_by[index] = limit
      if counter.used == 0 then empty(index, limit) end
    end
  end
end

-- Makes the usual reserve, which has room and follows no reset. For any other, it returns nil and
-- has changed nothing.
local function reserve_usual(number, limits, at, first_key)
  local size = #limits
  for n = 1, size do
    local limit, index = limits[n], indexes[first_key + n]
    local algorithm, unit = limit.algorithm, limit.unit
    local counter = counters[index] or algorithm.load(values[index], limit, names[index])
    local amount = unit and operations[at + 2 + unit] or limit.cost or operations[at + 2]
    counters[index], targets[n] = counter, amount
    if not counter then return end
    if limit.has_slots then
      if algorithm.test(counter, limit, 1) > 0 then return end
    elseif not algorithm.adds_up or amount == 0 or counter.used + amount > limit.size
      or values[indexes[first_key + limit.mark_key]] then
      return
    end
  end
  local holder, lease_ms = operations[at + limits.stride], operations[at + limits.stride + 1] or 0
  local lease_end = now + lease_ms
  local record = pack(HEAD, VERSION, lease_end, lease_ms)
  for n = 1, size do
    local limit, index, amount = limits[n], indexes[first_key + n], targets[n]
    if limit.has_slots then
      limit.algorithm.hold(counters[index], holder, lease_end, false)
      record = record .. limit.charge
    elseif limit.algorithm.correct then
      local charge = {0, 0}
      correct(index, limit, charge, amount)
      record = record .. packed_charge(limit.id, charge)
    else
      limit.algorithm.apply(counters[index], limit, amount)
      charged_by[index] = limit
      record = record .. pack(CHARGE_OF_ONE_PART, limit.id, amount, 0, 1, now, amount)
    end
  end
  local index = indexes[first_key + limits.record_key]
  values[index], expiries[index] = record, lease_end + CORRECTABLE_AFTER_LEASE_MS
  adjustments[#adjustments + 1] = pack(ADJUSTMENT, number, 0, lease_ms > 0 and lease_end or 0, 0)
  return true
end

-- Tests a reserve or an amend, and notes any refusal. It returns whether the operation may go
-- ahead, and its refusal if only shadow limits lack room.
local function test_targets(number, limits, first_key)
  local size, refusal = #limits, nil
  for n = 1, size do
    local limit, counter = limits[n], counters[indexes[first_key + n]]
    local wait = counter and wait_for(counter, limit, targets[n], charges[n]) or 0
    if wait ~= 0 then
      if not refusal then
        refusal = {number, 1}
        for i = 1, size do refusal[i + 2] = 0 end
        batch.refusals[#batch.refusals + 1] = refusal
      end
      refusal[n + 2] = wait
      if not limit.shadow then refusal[2] = 0 end
    elseif not (counter or limit.shadow) then
      batch.unmetered[#batch.unmetered + 1] = number
      return false
    end
  end
  return not refusal or refusal[2] == 1, refusal
end

local function adjust(number, kind, limits, at, first_key)
  local fields, record_index = at + limits.stride, indexes[first_key + limits.record_key]
  local holder, lease_ms, prior = operations[fields], operations[fields + 1], operations[fields + 2]
  local record, lease_before, lease_end = kind ~= 'reserve' and values[record_index], 0, nil
  if record and #record >= HEAD_SIZE then
    local version, stored_end, stored_lease_ms = unpack_bytes(HEAD, record)
    if version == VERSION and stored_end + CORRECTABLE_AFTER_LEASE_MS > now then
      lease_before, lease_ms = stored_end > now and stored_end or 0, lease_ms or stored_lease_ms
      lease_end = kind == 'renew' and now + lease_ms or stored_end
    end
  end
  if not lease_end and (kind == 'reserve' or prior) then
    record, lease_ms = false, lease_ms or 0
    lease_end = now + lease_ms
  end

  local size, is_ending = #limits, kind == 'settle' or kind == 'cancel'
  for n = 1, size do charges[n] = false end
  local is_read, other_charges = false, nil
  if lease_end and (kind ~= 'renew' or lease_before > 0) then
    local bytes, start = record or '', record and HEAD_SIZE + 1 or 1
    if prior and not record then
      for id, charge in pairs(prior) do bytes = bytes .. packed_charge(id, charge) end
    end
    is_read, other_charges = pcall(read_charges, bytes, start, limits, is_ending)
  end
  if not is_read then
    batch.refusals[#batch.refusals + 1] = {number, 0}
    return
  end

  for n = 1, size do
    local limit, index = limits[n], indexes[first_key + n]
    local counter = counters[index] or counter_at(index, limit)
    targets[n] = counter and target_of(kind, limit, charges[n], at) or false
  end
  local is_tested, refusal = kind == 'reserve' or kind == 'amend', nil
  if is_tested then
    local may_go_ahead
    may_go_ahead, refusal = test_targets(number, limits, first_key)
    if not may_go_ahead then return end
  end
  local has_room = not (IS_FULL and is_tested and not record)
  if not has_room then
    batch.unmetered[#batch.unmetered + 1] = number
    if kind == 'amend' or batch.passes_when_full:byte(number + 1) ~= 1 then return end
  end

  if is_ending then lease_end = 0 end
  local is_above = 0
  for n = 1, size do
    local limit, index, target, charge = limits[n], indexes[first_key + n], targets[n], charges[n]
    if not target then -- This limit is left alone.
    elseif refusal and refusal[n + 2] ~= 0 then
      charges[n] = charge or {REFUSED, 0}
    elseif not limit.has_slots then
      local mark = indexes[first_key + limit.mark_key]
      local reset_number = values[mark] and last_reset(mark) or 0
      if not charge or reset_number > charge[2] then
        charge = {charge and charge[1] or 0, reset_number, nil, nil}
        charges[n] = charge
      end
      if kind == 'settle' and target > charge[1] then is_above = 1 end
      if limit.unit and kind ~= 'reserve' and target ~= charge[1] then
        changes[#changes + 1] = pack(CHANGE, number, n - 1, target - charge[1])
      end
      if not is_tested and not limit.algorithm.adds_up then
        limit.algorithm.test(counters[index], limit, 1)
      end
      correct(index, limit, charge, target)
    elseif has_room then
      charges[n] = charge or {1, 0}
      limit.algorithm.hold(counters[index], holder, lease_end, lease_before > 0)
    end
  end
  if not has_room then return end
  if is_ending then
    if values[record_index] then values[record_index], expiries[record_index] = false, 0 end
  else
    record = pack(HEAD, VERSION, lease_end, lease_ms) .. other_charges
    for n = 1, size do
      if charges[n] then record = record .. packed_charge(limits[n].id, charges[n]) end
    end
    values[record_index], expiries[record_index] = record, lease_end + CORRECTABLE_AFTER_LEASE_MS
  end
  local lease_after = lease_end > now and lease_end or 0
  adjustments[#adjustments + 1] = pack(ADJUSTMENT, number, lease_before, lease_after, is_above)
end

-- Runs one operation, and returns where the fields, keys and readings of the next one start.
local function run(number, kind, limits, at, first_key, filled)
  local size = #limits
  if kind == 'reset' then
    reset(limits, first_key)
    return at + limits.stride, first_key + 2 * size, filled
  end
  if not limits.positions then lay_out(limits) end
  if kind ~= 'reserve' or IS_FULL or not reserve_usual(number, limits, at, first_key) then
    adjust(number, kind, limits, at, first_key)
  end
  if kind == 'reserve' or kind == 'amend' then
    for n = 1, size do
      local counter = counters[indexes[first_key + n]]
      readings[filled + 1] = counter and counter.used or 0
      readings[filled + 2] = counter and counter.reset_at or now
      filled = filled + 2
    end
  end
  return at + limits.stride + 3, first_key + limits.record_key, filled
end

-- Writes the marks and records, deletes what has ended, and returns the packed adjustments and
-- changes of estimates.
local function write()
  for index in pairs(emptied) do
    if values[index] and not charged_by[index] then expiries[index] = 0 end
  end
  local ended, last_expiry, text = {}, nil, nil
  for index, expiry in pairs(expiries) do
    if expiry == 0 then
      ended[#ended + 1] = names[index]
    else
      if expiry ~= last_expiry then last_expiry, text = expiry, format('%d', expiry) end
      call('SET', names[index], values[index], 'PXAT', text)
    end
  end
  if ended[1] and redis.acl_check_cmd('DEL', ended[1]) then
    call('DEL', unpack(ended))
  else -- An ACL that suits checks may forbid DEL, and an expiry in the past does the same.
    for _, name in ipairs(ended) do call('SET', name, '', 'PXAT', '1') end
  end
  return table.concat(adjustments), table.concat(changes)
end

return {run = run, write = write}
