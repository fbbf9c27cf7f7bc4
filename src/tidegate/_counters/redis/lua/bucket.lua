-- The token bucket. Its twin is `_core/algorithms/bucket.py`, which explains its parts and fields.
-- A value holds a version, `used`, `refilled`, `at` and `full_at`. A counter keeps what was last
-- charged in `taken`, `refilled`, `at` and `full_at`, since limits of two sizes may read it.

local VERSION, MAX_TOTAL = 1, 2 ^ 53 - 1
local VALUE, VALUE_SIZE = '<BI8I4I6I8', 27
local fmod, min = math.fmod, math.min

-- Returns the quotient and remainder of (a * b + c) / d. The product may be too large for a double,
-- but both results are exact unless the quotient is itself past MAX_TOTAL.
local function divide(a, b, c, d)
  local whole = a * b + c
  if whole < MAX_TOTAL then
    local remainder = fmod(whole, d)
    return (whole - remainder) / d, remainder
  end
  local remainder, a_remainder = fmod(c, d), fmod(a, d)
  local quotient, a_quotient = (c - remainder) / d, (a - a_remainder) / d
  while b > 0 do -- Long multiplication, one bit of b at a time.
    if b % 2 == 1 then
      b, quotient, remainder = b - 1, quotient + a_quotient, remainder + a_remainder
      if remainder >= d then quotient, remainder = quotient + 1, remainder - d end
    end
    b, a_quotient, a_remainder = b / 2, a_quotient * 2, a_remainder * 2
    if a_remainder >= d then a_quotient, a_remainder = a_quotient + 1, a_remainder - d end
  end
  return quotient, remainder
end

-- Returns when `units` will have come back, rounded up, given the parts that already have.
local function time_of_refill(counter, limit, units, refilled)
  local window, rate = limit.window_ms, limit.size
  local wait = divide(units - 1, window, window - refilled + rate - 1, rate)
  return min(math.max(now, counter.at) + wait, MAX_TOTAL)
end

local function load(value, limit)
  if value then
    if #value ~= VALUE_SIZE then return nil end
    local version, taken, refilled, at, full_at = struct.unpack(VALUE, value)
    if version ~= VERSION then return nil end
    if full_at > now then
      return {taken = taken, refilled = refilled, at = at, full_at = full_at}
    end
  end
  return {taken = 0, refilled = 0, at = now, full_at = now, used = 0, reset_at = now}
end

local function test(counter, limit, amount)
  local used, refilled = counter.taken, counter.refilled
  if now > counter.at then
    local units
    units, refilled = divide(limit.size, now - counter.at, refilled, limit.window_ms)
    used = used - units
  end
  if used <= 0 then
    counter.used, counter.refilled_now, counter.reset_at = 0, 0, now
    return 0
  end
  counter.used, counter.refilled_now = used, refilled
  counter.reset_at = min(time_of_refill(counter, limit, used, refilled), counter.full_at)
  local excess = used + amount - limit.capacity
  if excess <= 0 then return 0 end
  return min(time_of_refill(counter, limit, excess, refilled), counter.reset_at) - now
end

local function apply(counter, limit, amount)
  local used, refilled = counter.used + amount, counter.refilled_now
  local full_at = time_of_refill(counter, limit, used, refilled)
  counter.taken, counter.refilled, counter.at = used, refilled, math.max(now, counter.at)
  counter.used, counter.full_at, counter.reset_at = used, full_at, full_at
end

local function refund(counter, limit, amount, charged_at)
  local window, at = limit.window_ms, math.max(now, counter.at)
  local units, parts = divide(limit.size, math.max(at - charged_at, 0), 0, window)
  if amount <= units then return end
  local used, refilled = counter.used - (amount - units), counter.refilled_now - parts
  if refilled < 0 then used, refilled = used + 1, refilled + window end
  if used <= 0 then
    counter.used = 0
    return true
  end
  local full_at = min(time_of_refill(counter, limit, used, refilled), counter.reset_at)
  counter.taken, counter.refilled, counter.refilled_now, counter.at = used, refilled, refilled, at
  counter.used, counter.full_at, counter.reset_at = used, full_at, full_at
  return true
end

local function dump(counter, limit)
  local full_at = counter.full_at
  local value = struct.pack(VALUE, VERSION, counter.taken, counter.refilled, counter.at, full_at)
  return value, string.format('%d', full_at)
end

return {load = load, test = test, apply = apply, refund = refund, dump = dump}
