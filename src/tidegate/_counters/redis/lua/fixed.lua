-- The fixed window. Its twin is `_core/algorithms/fixed.py`.
-- A value is that of a sliding window with one entry: a version, the total, the window's end, and
-- the total again.

local VERSION = 1
local VALUE, VALUE_SIZE = '<BI4I6I4', 15

local function load(value, limit)
  if value then
    if #value ~= VALUE_SIZE then return nil end
    local version, used, window_end = struct.unpack(VALUE, value)
    if version ~= VERSION then return nil end
    if window_end > now then return {used = used, reset_at = window_end} end
  end
  return {used = 0, reset_at = now, is_new = true}
end

local function test(counter, limit, amount)
  return counter.used + amount <= limit.size and 0 or counter.reset_at - now
end

local function apply(counter, limit, amount)
  if counter.is_new then counter.reset_at = now - now % limit.window_ms + limit.window_ms end
  counter.used = counter.used + amount
end

local function dump(counter, limit)
  local value = struct.pack(VALUE, VERSION, counter.used, counter.reset_at, counter.used)
  return value, counter.is_new and string.format('%d', counter.reset_at)
end

return {load = load, test = test, apply = apply, dump = dump}
