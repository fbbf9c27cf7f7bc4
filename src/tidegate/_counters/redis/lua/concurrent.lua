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
  return {name = name, lease_ends = {}, stored = false, change = 0, used = 0, reset_at = now}
end

local function note_reading(counter)
  local used = (counter.stored or 0) + counter.change
  counter.used, counter.reset_at = used > 0 and used or 0, used > 0 and now + HINTED_WAIT_MS or now
end

local function test(counter, limit, amount)
  if not counter.stored then
    counter.stored = call('ZCOUNT', counter.name, after_now, '+inf')
    note_reading(counter)
  end
  return counter.used < limit.size and 0 or HINTED_WAIT_MS
end

local function hold(counter, holder, lease_end, was_held)
  counter.change = counter.change + (lease_end > now and 1 or 0) - (was_held and 1 or 0)
  counter.lease_ends[holder] = lease_end
  note_reading(counter)
end

local texts = {} -- A batch's leases mostly end together, and formatting a number is slow.

local function write(counter)
  local name, last_end, last_end_text = counter.name, 0, nil
  for holder, lease_end in next, counter.lease_ends do
    if lease_end > now then
      local text = texts[lease_end] or format('%d', lease_end)
      texts[lease_end] = text
      call('ZADD', name, text, holder)
      if lease_end > last_end then last_end, last_end_text = lease_end, text end
    else
      call('ZREM', name, holder)
    end
  end
  if last_end_text and counter.stored == 0 then -- The key ends with these leases, and all in it.
    call('PEXPIREAT', name, last_end_text)
  elseif last_end_text then
    call('ZREMRANGEBYSCORE', name, '-inf', now_text)
    call('PEXPIREAT', name, format('%d', now + LONGEST_LEASE_MS))
  end
end

return {
  prepare = prepare, load = load, test = test, hold = hold, write = write,
  denied_command = denied_command,
}
