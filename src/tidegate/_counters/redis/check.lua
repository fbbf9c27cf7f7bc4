#!lua
-- Decides a batch of checks in order. The twin of _core/windows.py: change them together.
-- The first line makes Redis refuse up front when it is read-only or out of memory.
--
-- KEYS     each check's counters, in order; a counter may repeat
-- ARGV[1]  the time in milliseconds, or empty for Redis's own clock
-- ARGV[n]  one check's Terms.packed
-- Returns  {now, the denied checks, the checks with an unreadable counter,
--           (used, last expiry, wait) for each of KEYS}; checks are indexes from 0

local SLOTS, NEVER, VERSION = 60, -1, 1
-- A stored value: version, total, the newest entry, then older entries, oldest first.
local HEAD, HEAD_FIELDS, HEAD_SIZE = '<BI4I6I4', '<I4I6I4', 15
local ENTRY, ENTRY_SIZE = '<I6I4', 10

local KEYS, ARGV, call = KEYS, ARGV, redis.call
local pack, unpack_bytes, floor = struct.pack, struct.unpack, math.floor
local byte, sub = string.byte, string.sub

local now = tonumber(ARGV[1])
if not now then
  local time = call('TIME')
  now = time[1] * 1000 + floor(time[2] / 1000)
end

local function parse_terms(packed)
  local terms = {peek = byte(packed) == 1}
  for at = 2, #packed, 11 do
    local limit, window, units, sliding = unpack_bytes('<I4I4I2B', packed, at)
    local expiry = sliding == 1 and now + window or now - now % window + window
    -- The newest entry absorbs this admission if it expires at merge_from or later.
    local slot = floor(expiry * SLOTS / window)
    local merge_from = limit > SLOTS and math.ceil(slot * window / SLOTS) or expiry
    -- The key lives to the end of the slot, so a merge never needs a new expiry.
    local keep_until = string.format('%d', math.ceil((slot + 1) * window / SLOTS))
    terms[#terms + 1] = {
      limit = limit, window = window, units = units,
      expiry = expiry, merge_from = merge_from, keep_until = keep_until,
    }
  end
  return terms
end

local function wait_for(excess, newest, older, start)
  for at = start, #older, ENTRY_SIZE do
    local expiry, units = unpack_bytes(ENTRY, older, at)
    excess = excess - units
    if excess <= 0 then return expiry - now end
  end
  return newest - now
end

local function merge_one_pair(older, window)
  for at = 1, #older - ENTRY_SIZE, ENTRY_SIZE do
    local first, first_units, second, second_units = unpack_bytes('<I6I4I6I4', older, at)
    if floor(first * SLOTS / window) == floor(second * SLOTS / window) then
      local merged = pack(ENTRY, second, first_units + second_units)
      return sub(older, 1, at - 1) .. merged .. sub(older, at + 2 * ENTRY_SIZE)
    end
  end
  return older
end

-- Read each counter once. Its state is at one index of these arrays, which spares a table each.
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
local totals, newests, newest_units, starts, damaged = {}, {}, {}, {}, {}
for i = 1, count do
  local value = values[i]
  local total, newest, units, start = 0, now, 0, HEAD_SIZE + 1
  local older_size = value and #value - HEAD_SIZE
  if value and (older_size < 0 or older_size % ENTRY_SIZE > 0 or byte(value) ~= VERSION) then
    damaged[i], value = true, false -- Or from a newer release. It is left as it is.
  elseif value then
    total, newest, units = unpack_bytes(HEAD_FIELDS, value, 2)
    if newest <= now then total, newest, units, value = 0, now, 0, false end
  end
  if value then
    while start < #value do
      local expiry, expired_units = unpack_bytes(ENTRY, value, start)
      if expiry > now then break end
      total, start = total - expired_units, start + ENTRY_SIZE
    end
  else
    values[i] = ''
  end
  totals[i], newests[i], newest_units[i], starts[i] = total, newest, units, start
end

-- Decide in arrival order. A counter's live older entries are values[i] from starts[i] on.
local parsed, denied, unreadable, numbers, charged_by = {}, {}, {}, {}, {}
local first_key, filled = 0, 0
for check = 2, #ARGV do
  local packed = ARGV[check]
  local terms = parsed[packed]
  if not terms then
    terms = parse_terms(packed)
    parsed[packed] = terms
  end

  local size, allowed = #terms, true
  for n = 1, size do
    local rule, i = terms[n], indexes[first_key + n]
    if damaged[i] then unreadable[#unreadable + 1] = check - 2 end
    if damaged[i] or totals[i] + rule.units > rule.limit then allowed = false end
  end
  if not allowed then denied[#denied + 1] = check - 2 end
  local charging = allowed and not terms.peek

  for n = 1, size do
    local rule, i, wait = terms[n], indexes[first_key + n], 0
    local total, newest, units = totals[i], newests[i], rule.units
    if charging then
      if total == 0 then
        newest_units[i], starts[i] = units, 1
      elseif newest >= rule.merge_from then
        newest_units[i] = newest_units[i] + units
      else
        local older = sub(values[i], starts[i]) .. pack(ENTRY, newest, newest_units[i])
        if #older > SLOTS * ENTRY_SIZE then older = merge_one_pair(older, rule.window) end
        newest_units[i], values[i], starts[i] = units, older, 1
      end
      total = total + units
      if rule.expiry > newest then newest = rule.expiry end
      totals[i], newests[i], charged_by[i] = total, newest, rule
    elseif units > rule.limit then
      wait = NEVER
    elseif total + units > rule.limit then
      wait = wait_for(total + units - rule.limit, newest, values[i], starts[i])
    end
    numbers[filled + 1], numbers[filled + 2], numbers[filled + 3] = total, newest, wait
    filled = filled + 3
  end
  first_key = first_key + size
end

-- Write each changed counter once. Nothing above wrote, so an error there charged nothing.
for i = 1, count do
  local rule = charged_by[i]
  if rule then
    local head = pack(HEAD, VERSION, totals[i], newests[i], newest_units[i])
    if starts[i] == HEAD_SIZE + 1 then
      call('SETRANGE', names[i], '0', head)
    elseif newests[i] > rule.expiry then -- The clock stepped back.
      call('SET', names[i], head .. sub(values[i], starts[i]), 'KEEPTTL')
    else
      call('SET', names[i], head .. sub(values[i], starts[i]), 'PXAT', rule.keep_until)
    end
  end
end

return {now, denied, unreadable, pack('<' .. string.rep('i8', filled), unpack(numbers))}
