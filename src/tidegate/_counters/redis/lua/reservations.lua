-- Runs resets and reservations, on the keys and counters of the driver's `batch`.
-- Its twin is `_core/reservations.py`, which explains a record and its charges.
--
-- After its counters, such an operation has the key of each one's reset mark, slots aside. One with
-- a reservation then has the key of its record, and the fields id, lease and prior charges.
-- A mark holds the number of the latest reset, and when the mark expires. A record is MessagePack:
-- {version, lease end, lease, {limit id = {estimate, last reset, time, amount, …}}}.

local NEVER, REFUSED, MAX_TOTAL = -1, -1, 2 ^ 53 - 1
local VERSION, CORRECTABLE_AFTER_LEASE_MS, MAX_REFUNDABLE_CHARGES = 1, 3600000, 8
local MARK, MARK_SIZE, ADJUSTMENT = '<I8I8', 16, '<i8i8i8i8'
local call, format, max, pack = redis.call, string.format, math.max, struct.pack

local operations, indexes = batch.operations, batch.indexes
local names, values = batch.names, batch.values
local counters, charged_by, readings = batch.counters, batch.charged_by, batch.readings
-- What `write` has to do, by a key's index. A record that is false has ended.
local emptied, marked, records, changed_slots = {}, {}, {}, {}
local adjustments, targets = {}, {}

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

local function record_at(index)
  local record = records[index]
  if record == nil and values[index] then
    local is_read, found = pcall(cmsgpack.unpack, values[index])
    record = is_read and type(found) == 'table' and found[1] == VERSION and found
  end
  return record and record[2] + CORRECTABLE_AFTER_LEASE_MS > now and record
end

local function reset(limits, first_key)
  for n, limit in ipairs(limits) do
    local index, mark = indexes[first_key + n], indexes[first_key + #limits + n]
    local counter = counter_at(index, limit)
    if counter then limit.algorithm.test(counter, limit, 1) end
    if counter and counter.used > 0 then
      local earlier, expiry = last_reset(mark)
      marked[mark] = max(counter.reset_at, expiry)
      values[mark] = pack(MARK, max(now, earlier + 1), marked[mark])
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

local function adjust(number, kind, limits, at, first_key, record_index)
  local fields = at + limits.stride
  local holder, lease_ms, prior = operations[fields], operations[fields + 1], operations[fields + 2]
  local record = kind ~= 'reserve' and record_at(record_index)
  local lease_before, lease_end, charges = 0, nil, nil
  if record then
    lease_before = record[2] > now and record[2] or 0
    lease_ms, charges = lease_ms or record[3], record[4]
    lease_end = kind == 'renew' and now + lease_ms or record[2]
  elseif kind == 'reserve' or prior then
    lease_ms, charges = lease_ms or 0, prior or {}
    lease_end = now + lease_ms
  end
  if not charges or (kind == 'renew' and lease_before == 0) then
    batch.refusals[#batch.refusals + 1] = {number, 0}
    return
  end

  local size, is_tested = #limits, kind == 'reserve' or kind == 'amend'
  local refusal
  for n = 1, size do
    local limit = limits[n]
    local index, charge = indexes[first_key + n], charges[limit.id]
    local counter = counters[index] or counter_at(index, limit)
    targets[n] = counter and target_of(kind, limit, charge, at)
    if counter then
      local wait = is_tested and wait_for(counter, limit, targets[n], charge) or 0
      if wait ~= 0 then
        if not refusal then
          refusal = {number, 1}
          for i = 1, size do refusal[i + 2] = 0 end
          batch.refusals[#batch.refusals + 1] = refusal
        end
        refusal[n + 2] = wait
        if not limit.shadow then refusal[2] = 0 end
      end
    elseif is_tested and not limit.shadow then
      batch.unmetered[#batch.unmetered + 1] = number
      return
    end
  end
  if refusal and refusal[2] == 0 then return end

  local has_room = not (IS_FULL and is_tested and not record)
  if not has_room then
    batch.unmetered[#batch.unmetered + 1] = number
    if kind == 'amend' or batch.passes_when_full:byte(number + 1) ~= 1 then return end
  end
  if kind == 'settle' or kind == 'cancel' then lease_end = 0 end
  local mark_key, is_above = first_key + size, 0
  for n = 1, size do
    local limit, index, target = limits[n], indexes[first_key + n], targets[n]
    local charge = charges[limit.id]
    if not limit.has_slots then mark_key = mark_key + 1 end
    if not target then -- This limit is left alone.
    elseif refusal and refusal[n + 2] ~= 0 then
      charges[limit.id] = charge or {REFUSED, 0}
    elseif not limit.has_slots then
      local mark = indexes[mark_key]
      local reset_number = values[mark] and last_reset(mark) or 0
      if not charge or reset_number > charge[2] then
        charge = {charge and charge[1] or 0, reset_number, nil, nil}
        charges[limit.id] = charge
      end
      if kind == 'settle' and target > charge[1] then is_above = 1 end
      if not is_tested then limit.algorithm.test(counters[index], limit, 1) end
      correct(index, limit, charge, target)
    elseif has_room then
      charges[limit.id], changed_slots[index] = charge or {1, 0}, limit
      limit.algorithm.hold(counters[index], holder, lease_end, lease_before > 0)
    end
  end
  if has_room then
    records[record_index] = lease_end > 0 and {VERSION, lease_end, lease_ms, charges}
    local lease_after = lease_end > now and lease_end or 0
    adjustments[#adjustments + 1] = pack(ADJUSTMENT, number, lease_before, lease_after, is_above)
  end
end

-- Runs one operation, and returns where the fields, keys and readings of the next one start.
local function run(number, kind, limits, at, first_key, filled)
  local size = #limits
  if kind == 'reset' then
    reset(limits, first_key)
    return at + limits.stride, first_key + 2 * size, filled
  end
  local last_key = first_key + size + 1
  for n = 1, size do
    if not limits[n].has_slots then last_key = last_key + 1 end
  end
  adjust(number, kind, limits, at, first_key, indexes[last_key])
  if kind == 'reserve' or kind == 'amend' then
    for n = 1, size do
      local counter = counters[indexes[first_key + n]]
      readings[filled + 1] = counter and counter.used or 0
      readings[filled + 2] = counter and counter.reset_at or now
      filled = filled + 2
    end
  end
  return at + limits.stride + 3, last_key, filled
end

-- Writes what the driver does not, and returns the packed adjustments.
local function write()
  local ended, lease_end, expiry_text = {}, nil, nil
  for index in pairs(emptied) do
    if values[index] and not charged_by[index] then ended[#ended + 1] = names[index] end
  end
  for index, expiry in pairs(marked) do
    call('SET', names[index], values[index], 'PXAT', format('%d', expiry))
  end
  for index, record in pairs(records) do
    if record then
      if record[2] ~= lease_end then
        lease_end, expiry_text = record[2], format('%d', record[2] + CORRECTABLE_AFTER_LEASE_MS)
      end
      call('SET', names[index], cmsgpack.pack(record), 'PXAT', expiry_text)
    elseif values[index] then
      ended[#ended + 1] = names[index]
    end
  end
  if ended[1] and redis.acl_check_cmd('DEL', ended[1]) then
    call('DEL', unpack(ended))
  else -- An ACL that suits checks may forbid DEL, and an expiry in the past does the same.
    for _, name in ipairs(ended) do call('SET', name, '', 'PXAT', '1') end
  end
  for index, limit in pairs(changed_slots) do limit.algorithm.write(counters[index]) end
  return table.concat(adjustments)
end

return {run = run, write = write}
