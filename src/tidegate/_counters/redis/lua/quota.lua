-- Counts quotas. The usual check, and the reading of an account, work on the stored bytes here.
-- All else needs `accounts.lua`. Defining that takes longer than a check, so `bind` does it.
-- A value is a version, and then the fields of an account in their order in `_core/accounts.py`.
-- After its amounts, an operation with quotas has its anchor, when that was set, its generation,
-- and the credits granted for each quota.

local MAX_TOTAL, MOST_LEFT, KEPT_WITH_CREDITS_MS = 2 ^ 53 - 1, 10 ^ 15 - 1, 400 * 86400000
-- Doubles hold these integers exactly, and Lua packs them several times faster.
local VERSION, LAYOUT, UP_TO_USED, VALUE_SIZE = 1, '<Bddddddddddddddd', '<Bd', 121
local USE = '<HBi8i8i8i8i8i8'
local pack, unpack_bytes = struct.pack, struct.unpack

local uses, use_count, found = {}, 0, {}
local quotas, accounts -- What this file returns, and what `accounts.lua` does.
local batch, operations, indexes, charged_by, values, readings -- These are set by `attach`.
-- By a key's index, the bytes with which `charge_usual` has replaced the start of its value.
local overwritten, staged = {}, {}

local function attach(its_batch)
  batch, operations, indexes = its_batch, its_batch.operations, its_batch.indexes
  charged_by, values, readings = batch.charged_by, batch.values, batch.readings
end

local function value_at(index)
  local start = overwritten[index]
  return start and start .. values[index]:sub(#start + 1) or values[index]
end

local function is_readable(value)
  return #value == VALUE_SIZE and value:byte() == VERSION
end

-- Does the work of `bind`, `test`, `apply` and `dump` for the usual check, whose accounts are
-- running and have room. It goes from bytes to bytes, which is much quicker than making counters.
-- For any other check it returns nil, and has changed nothing. Its readings go after `filled`.
local function charge_usual(number, limits, at, last_plain_key, filled)
  local billing, plain, count = at + limits.billing_offset, limits.plain_count, #limits.quotas
  for nth = 1, count do
    local limit, index = limits[plain + nth], indexes[last_plain_key + nth]
    local is_overwritten, amount = overwritten[index], operations[at + 2 + (limit.unit or 0)]
    local value = is_overwritten and value_at(index) or values[index]
    if charged_by[index] or not value or #value ~= VALUE_SIZE or amount == 0 then return end
    local version, used, expiry, anchor, anchored_at, generation, start, ends_at, repair_id,
      used_refunded, credits, credits_refunded, overage, overage_refunded, spent, spent_refunded =
      unpack_bytes(LAYOUT, value)
    if version ~= VERSION or ends_at <= now or used + amount > MAX_TOTAL
      or anchor ~= operations[billing] or generation ~= operations[billing + 2] then
      return
    end

    local size, balance = limit.size, operations[billing + 2 + nth] - spent
    local of_quota = size - used + credits + overage
    if of_quota < 0 then of_quota = 0 end
    if balance < 0 then balance = 0 end
    local left, as_credits, as_overage = of_quota - amount + balance, 0, 0
    if left < 0 then
      if not limit.allows_overage then return end
      left, as_credits, as_overage = 0, balance, -left
    elseif amount > of_quota then
      as_credits = amount - of_quota
    end

    if amount <= of_quota and not is_overwritten then
      staged[nth] = pack(UP_TO_USED, version, used + amount)
    elseif as_credits == 0 or expiry == ends_at + KEPT_WITH_CREDITS_MS then
      staged[nth] = pack(
        LAYOUT, version, used + amount, expiry, anchor, anchored_at, generation, start, ends_at,
        repair_id, used_refunded, credits + as_credits, credits_refunded, overage + as_overage,
        overage_refunded, spent + as_credits, spent_refunded)
    else
      return -- The first credits that are spent move the key's expiry.
    end
    uses[use_count + nth] =
      pack(USE, number, plain + nth - 1, start, ends_at, generation, amount, as_credits, as_overage)
    filled = filled + 2
    readings[filled - 1] = size - (left < MOST_LEFT and left or MOST_LEFT)
    readings[filled] = ends_at
  end
  for nth = 1, count do overwritten[indexes[last_plain_key + nth]] = staged[nth] end
  use_count = use_count + count
  return true
end

-- Makes each quota's counter that of the running period. Until the first call of this, `quotas` has
-- no `load`, `test`, `apply`, `correct` or `dump`.
local function bind(number, limits, at, first_key)
  if not accounts then
    accounts = definitions('accounts', now, {
      MAX_TOTAL = MAX_TOTAL, MOST_LEFT = MOST_LEFT, KEPT_WITH_CREDITS_MS = KEPT_WITH_CREDITS_MS,
      VERSION = VERSION, LAYOUT = LAYOUT,
      batch = batch, value_at = value_at, is_readable = is_readable,
      add_use = function(...)
        use_count = use_count + 1
        uses[use_count] = pack(USE, ...)
      end,
    })
    quotas.load, quotas.test, quotas.apply = accounts.load, accounts.test, accounts.apply
    quotas.correct, quotas.dump = accounts.correct, accounts.dump
  end
  accounts.bind(number, limits, at, first_key)
end

-- Reads an account, after any repair that still applies. Only a repair needs a counter.
local function sync(number, limits, at, first_key)
  local index, fields = indexes[first_key + 1], operations[at + limits.stride]
  local stored = values[index]
  if (stored and not is_readable(stored)) or (IS_FULL and fields and not stored) then
    batch.unmetered[#batch.unmetered + 1] = number
    return
  end
  if fields then
    bind(number, limits, at, first_key)
    local limit = limits[1]
    if accounts.repair(batch.counters[index], limit, fields) then charged_by[index] = limit end
  end
  local value = charged_by[index] and accounts.dump(batch.counters[index]) or value_at(index)
  if value then found[#found + 1] = pack('<I2', number) .. value end
end

-- Writes what `charge_usual` left, and returns the packed uses and accounts.
local function write(names)
  local call = redis.call
  for index, start in pairs(overwritten) do
    if not charged_by[index] then call('SETRANGE', names[index], '0', start) end
  end
  return table.concat(uses, '', 1, use_count), table.concat(found)
end

quotas = {
  adds_up = true, attach = attach, charge_usual = charge_usual, bind = bind, sync = sync,
  write = write,
}
return quotas
