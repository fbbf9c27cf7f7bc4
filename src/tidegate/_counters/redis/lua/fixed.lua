-- The fixed window. Its twin is `_core/algorithms/fixed.py`.
-- A value is that of a sliding window with one entry: a version, the total, the window's end, and
-- the total again. A wide limit's amounts take 8 bytes.

local VERSION = 1

local function prepare(limit)
  if limit.wide then
    limit.layout, limit.value_size = '<BI8I6I8', 23
  else
    limit.layout, limit.value_size = '<BI4I6I4', 15
  end
end

local function load(value, limit)
  if value then
    if #value ~= limit.value_size then return nil end
    local version, used, window_end = struct.unpack(limit.layout, value)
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

local function refund(counter, limit, amount, charged_at)
  if charged_at - charged_at % limit.window_ms + limit.window_ms ~= counter.reset_at then return end
  counter.used = math.max(counter.used - amount, 0)
  return true
end

local function dump(counter, limit)
  local value = struct.pack(limit.layout, VERSION, counter.used, counter.reset_at, counter.used)
  return value, counter.is_new and string.format('%d', counter.reset_at)
end

return {
  adds_up = true, prepare = prepare, load = load, test = test, apply = apply, refund = refund,
  dump = dump,
}
