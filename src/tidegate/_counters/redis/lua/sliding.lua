-- The sliding window. Its twin is `_core/algorithms/sliding.py`.
-- A value has a head, with a version, the total and the newest entry, and then the older entries,
-- oldest first. A counter's `log` is the whole stored value until an older entry changes, and from
-- then on only the older entries. A head's size is no multiple of an entry's, which tells the two
-- apart. That keeps a counter to four fields, and so to Lua's smallest table that fits.

local SLOTS, VERSION = 60, 1
local pack, unpack_bytes, sub = struct.pack, struct.unpack, string.sub

-- Returns the first millisecond of the slot that is `later` slots after the one of `time`.
local function slot_start(time, window, later)
  local sixtieths = time * SLOTS
  sixtieths = sixtieths - sixtieths % window + later * window
  return (sixtieths + -sixtieths % SLOTS) / SLOTS
end

local function older_entries(log, limit)
  return #log % limit.entry_size > 0 and sub(log, limit.head_size + 1) or log
end

return {
  adds_up = true,

  prepare = function(limit)
    if limit.wide then
      limit.head, limit.head_size, limit.entry, limit.entry_size = '<BI8I6I8', 23, '<I6I8', 14
    else
      limit.head, limit.head_size, limit.entry, limit.entry_size = '<BI4I6I4', 15, '<I6I4', 10
    end
    -- The newest entry absorbs a charge if it expires at `merge_from` or later.
    local expiry = now + limit.window_ms
    limit.merge_from = limit.size > SLOTS and slot_start(expiry, limit.window_ms, 0) or expiry
  end,

  load = function(log, limit)
    if log then
      local length, head_size = #log, limit.head_size
      if length < head_size or (length - head_size) % limit.entry_size > 0 then return nil end
      local version, used, newest, newest_amount, at = unpack_bytes(limit.head, log)
      if version ~= VERSION then return nil end
      if newest > now then
        while at < length do
          local expiry, amount, next_at = unpack_bytes(limit.entry, log, at)
          if expiry > now then break end
          used, at = used - amount, next_at
        end
        if at > head_size + 1 then log = sub(log, at) end
        return {used = used, reset_at = newest, newest_amount = newest_amount, log = log}
      end
    end
    return {used = 0, reset_at = now, newest_amount = 0, log = ''}
  end,

  test = function(counter, limit, amount)
    local excess = counter.used + amount - limit.size
    if excess <= 0 then return 0 end
    local older = older_entries(counter.log, limit)
    for at = 1, #older, limit.entry_size do
      local expiry, returned = unpack_bytes(limit.entry, older, at)
      excess = excess - returned
      if excess <= 0 then return expiry - now end
    end
    return counter.reset_at - now
  end,

  apply = function(counter, limit, amount)
    local used, newest, window = counter.used, counter.reset_at, limit.window_ms
    counter.used = used + amount
    if now + window > newest then counter.reset_at = now + window end
    if newest >= limit.merge_from or used == 0 then
      counter.newest_amount = counter.newest_amount + amount
      return
    end
    local entry, size = limit.entry, limit.entry_size
    local older = older_entries(counter.log, limit) .. pack(entry, newest, counter.newest_amount)
    if #older > SLOTS * size then -- Two of them share a slot, and become one.
      for at = 1, #older - size, size do
        local first, first_amount = unpack_bytes(entry, older, at)
        local second, second_amount, rest = unpack_bytes(entry, older, at + size)
        if second < slot_start(first, window, 1) then
          local merged = pack(entry, second, first_amount + second_amount)
          older = sub(older, 1, at - 1) .. merged .. sub(older, rest)
          break
        end
      end
    end
    counter.newest_amount, counter.log = amount, older
  end,

  refund = function(counter, limit, amount, charged_at)
    local expiry = charged_at + limit.window_ms
    if expiry <= now or expiry > counter.reset_at then return end
    local log, entry, size = counter.log, limit.entry, limit.entry_size
    local start, at = #log % size > 0 and limit.head_size + 1 or 1, #log + 1
    -- A merged entry takes the later expiry, so the charge is in the first that is no earlier.
    while at > start and unpack_bytes(entry, log, at - size) >= expiry do at = at - size end
    if at <= #log then
      local entry_expiry, held = unpack_bytes(entry, log, at)
      local kept = held > amount and pack(entry, entry_expiry, held - amount) or ''
      counter.log = sub(log, start, at - 1) .. kept .. sub(log, at + size)
      counter.used = counter.used - math.min(amount, held)
    elseif counter.newest_amount > amount then
      counter.used, counter.newest_amount = counter.used - amount, counter.newest_amount - amount
    else -- No entry is kept at 0, so the one before the newest takes its place.
      counter.used = counter.used - counter.newest_amount
      if at > start then
        counter.reset_at, counter.newest_amount = unpack_bytes(entry, log, at - size)
        counter.log = sub(log, start, at - size - 1)
      end
    end
    return true
  end,

  dump = function(counter, limit)
    local newest, log = counter.reset_at, counter.log
    local head = pack(limit.head, VERSION, counter.used, newest, counter.newest_amount)
    if #log % limit.entry_size > 0 then return head end
    -- The key lives to the end of its newest entry's slot, so a merge never needs a new expiry.
    if limit.key_expiry_for ~= newest then
      limit.key_expiry_for = newest
      limit.key_expiry = string.format('%d', slot_start(newest, limit.window_ms, 1))
    end
    return head .. log, limit.key_expiry
  end,
}
