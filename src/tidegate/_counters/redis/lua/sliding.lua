-- The sliding window. Its twin is `_core/algorithms/sliding.py`.
-- A value holds a version, the total, the newest entry, and then the older entries, oldest first.
-- A counter's live older entries are those in `log` from the byte `start` on.

local SLOTS, VERSION = 60, 1
local pack, unpack_bytes, sub = struct.pack, struct.unpack, string.sub
local floor, ceil = math.floor, math.ceil

-- The key lives to the end of its newest entry's slot, so a merge never needs a new expiry.
local function end_of_slot(expiry, window)
  return string.format('%d', ceil((floor(expiry * SLOTS / window) + 1) * window / SLOTS))
end

local function prepare(limit)
  if limit.wide then
    limit.head, limit.head_size, limit.entry, limit.entry_size = '<BI8I6I8', 23, '<I6I8', 14
  else
    limit.head, limit.head_size, limit.entry, limit.entry_size = '<BI4I6I4', 15, '<I6I4', 10
  end
  local window = limit.window_ms
  local expiry = now + window
  limit.expiry = expiry
  -- The newest entry absorbs a charge if it expires at `merge_from` or later.
  local slot_start = ceil(floor(expiry * SLOTS / window) * window / SLOTS)
  limit.merge_from = limit.size > SLOTS and slot_start or expiry
end

local function load(value, limit)
  if value then
    local length = #value
    local older_size = length - limit.head_size
    if older_size < 0 or older_size % limit.entry_size > 0 then return nil end
    local version, used, newest, newest_amount, start = unpack_bytes(limit.head, value)
    if version ~= VERSION then return nil end
    if newest > now then
      while start < length do
        local expiry, amount = unpack_bytes(limit.entry, value, start)
        if expiry > now then break end
        used, start = used - amount, start + limit.entry_size
      end
      return {
        used = used, reset_at = newest, newest_amount = newest_amount, log = value, start = start,
      }
    end
  end
  return {used = 0, reset_at = now, newest_amount = 0, log = '', start = 1}
end

local function test(counter, limit, amount)
  local excess = counter.used + amount - limit.size
  if excess <= 0 then return 0 end
  for at = counter.start, #counter.log, limit.entry_size do
    local expiry, returned = unpack_bytes(limit.entry, counter.log, at)
    excess = excess - returned
    if excess <= 0 then return expiry - now end
  end
  return counter.reset_at - now
end

local function merge_one_pair(older, limit)
  local window = limit.window_ms
  for at = 1, #older - limit.entry_size, limit.entry_size do
    local first, first_amount = unpack_bytes(limit.entry, older, at)
    local second, second_amount, rest = unpack_bytes(limit.entry, older, at + limit.entry_size)
    if floor(first * SLOTS / window) == floor(second * SLOTS / window) then
      local merged = pack(limit.entry, second, first_amount + second_amount)
      return sub(older, 1, at - 1) .. merged .. sub(older, rest)
    end
  end
  return older
end

local function apply(counter, limit, amount)
  local used, newest = counter.used, counter.reset_at
  if used == 0 or newest >= limit.merge_from then
    counter.newest_amount = counter.newest_amount + amount
  else
    local entry = pack(limit.entry, newest, counter.newest_amount)
    local older = sub(counter.log, counter.start) .. entry
    if #older > SLOTS * limit.entry_size then older = merge_one_pair(older, limit) end
    counter.newest_amount, counter.log, counter.start = amount, older, 1
  end
  counter.used = used + amount
  if limit.expiry > newest then counter.reset_at = limit.expiry end
end

local function refund(counter, limit, amount, charged_at)
  local expiry = charged_at + limit.window_ms
  if expiry <= now or expiry > counter.reset_at then return end
  local log, start, entry, size = counter.log, counter.start, limit.entry, limit.entry_size
  -- A merged entry takes the later expiry, so the charge is in the first that is no earlier.
  local at = #log + 1
  while at > start and unpack_bytes(entry, log, at - size) >= expiry do at = at - size end
  if at <= #log then
    local entry_expiry, held = unpack_bytes(entry, log, at)
    local kept = held > amount and pack(entry, entry_expiry, held - amount) or ''
    counter.log, counter.start = sub(log, start, at - 1) .. kept .. sub(log, at + size), 1
    counter.used = counter.used - math.min(amount, held)
  elseif counter.newest_amount > amount then
    counter.used, counter.newest_amount = counter.used - amount, counter.newest_amount - amount
  else -- No entry is kept at 0, so the one before the newest takes its place.
    counter.used = counter.used - counter.newest_amount
    if at > start then
      counter.reset_at, counter.newest_amount = unpack_bytes(entry, log, at - size)
      counter.log, counter.start = sub(log, start, at - size - 1), 1
    end
  end
  return true
end

local function dump(counter, limit)
  local newest, start = counter.reset_at, counter.start
  local head = pack(limit.head, VERSION, counter.used, newest, counter.newest_amount)
  if start == limit.head_size + 1 then return head end -- No entry was added or dropped.
  if limit.key_expiry_for ~= newest then
    limit.key_expiry_for, limit.key_expiry = newest, end_of_slot(newest, limit.window_ms)
  end
  return head .. sub(counter.log, start), limit.key_expiry
end

return {prepare = prepare, load = load, test = test, apply = apply, refund = refund, dump = dump}
