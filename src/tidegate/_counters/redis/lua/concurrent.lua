-- The concurrent limit. Its twin is `_core/algorithms/concurrent.py`.
-- Its key is a sorted set of reservations' ids, scored by the ends of their leases. So it has
-- `hold` and `write` in place of `apply`, `refund` and `dump`, and counts its slots only if tested.

local HINTED_WAIT_MS, LONGEST_LEASE_MS = 1000, 3600000
local call, format = redis.call, string.format
local now_text = format('%d', now)
local after_now = '(' .. now_text

-- A forbidden command would stop the whole script, and with it the checks that don't need it.
local denied_command
for command, arguments in pairs({
  ZCOUNT = 2, ZADD = 2, ZREM = 1, ZREMRANGEBYSCORE = 2, PEXPIREAT = 1,
}) do
  if not redis.acl_check_cmd(command, KEYS[1], unpack({'0', '0'}, 1, arguments)) then
    denied_command = command
  end
end

local function prepare(limit)
  limit.has_slots = true
end

local function load(value, limit, name)
  if value or denied_command then return nil end
  return {name = name, stored = false, used = 0, reset_at = now}
end

local function test(counter, limit, amount)
  local used = counter.used
  if not counter.stored then -- Until now, `used` held only what this batch has changed.
    counter.stored = call('ZCOUNT', counter.name, after_now, '+inf')
    used = used + counter.stored
    if used < 0 then used = 0 end
    counter.used, counter.reset_at = used, used > 0 and now + HINTED_WAIT_MS or now
  end
  return used < limit.size and 0 or HINTED_WAIT_MS
end

-- The changes in order, each as a counter, a holder and the end of its lease.
local changes, filled = {}, 0

local function hold(counter, holder, lease_end, was_held)
  local used = counter.used + (lease_end > now and 1 or 0) - (was_held and 1 or 0)
  if used < 0 and counter.stored then used = 0 end
  counter.used, counter.reset_at = used, used > 0 and now + HINTED_WAIT_MS or now
  changes[filled + 1], changes[filled + 2], changes[filled + 3] = counter, holder, lease_end
  filled = filled + 3
end

local function write()
  local last_ends, texts = {}, {} -- Leases mostly end together, and formatting a number is slow.
  for at = 1, filled, 3 do
    local counter, lease_end = changes[at], changes[at + 2]
    if lease_end > now then
      texts[lease_end] = texts[lease_end] or format('%d', lease_end)
      call('ZADD', counter.name, texts[lease_end], changes[at + 1])
      if lease_end > (last_ends[counter] or 0) then last_ends[counter] = lease_end end
    else
      call('ZREM', counter.name, changes[at + 1])
    end
  end
  for counter, last_end in pairs(last_ends) do
    if counter.stored == 0 then -- The key ends with these leases, and so does all that is in it.
      call('PEXPIREAT', counter.name, texts[last_end])
    else
      call('ZREMRANGEBYSCORE', counter.name, '-inf', now_text)
      call('PEXPIREAT', counter.name, format('%d', now + LONGEST_LEASE_MS))
    end
  end
end

return {
  prepare = prepare, load = load, test = test, hold = hold, write = write,
  denied_command = denied_command,
}
