-- Makes counters of quotas' accounts, for all that `quota.lua` can't do on the stored bytes.
-- Its twin is `_core/accounts.py`, which explains an account and a repair.
-- `shared` comes from `quota.lua`. For each operation, `bind` must come before all else.

local NEVER, DEFAULT_ANCHOR, KEPT_MS = -1, 978307200000, 86400000
local MAX_TOTAL, MOST_LEFT, VERSION = shared.MAX_TOTAL, shared.MOST_LEFT, shared.VERSION
local LAYOUT, KEPT_WITH_CREDITS_MS = shared.LAYOUT, shared.KEPT_WITH_CREDITS_MS
-- A counter holds the account's fields at these positions, and its reading by name.
local USED, EXPIRY, ANCHOR, ANCHORED_AT, GENERATION, START, END, REPAIR_ID = 2, 3, 4, 5, 6, 7, 8, 9
local USED_REFUNDED, CREDITS, OVERAGE, SPENT = 10, 11, 13, 15 -- Their refunds follow the last three.
local min, max, pack, unpack_bytes, unpack = math.min, math.max, struct.pack, struct.unpack, unpack

local value_at, is_readable, add_use = shared.value_at, shared.is_readable, shared.add_use
local operations, indexes = shared.batch.operations, shared.batch.indexes
local counters, charged_by = shared.batch.counters, shared.batch.charged_by
local operation_number

local function load(value)
  if not value then return {} end
  if not is_readable(value) then return nil end
  -- Naming each field here gives the table its whole size at once.
  local account = {used = 0, reset_at = 0, of_quota = 0, stored_expiry = 0, unpack_bytes(LAYOUT, value)}
  if account[EXPIRY] <= now then return {} end
  account.stored_expiry = account[EXPIRY]
  return account
end

local function add(account, field, amount)
  account[field] = min(account[field] + amount, MAX_TOTAL)
  if field == SPENT and account[SPENT] > 0 then account[EXPIRY] = account[END] + KEPT_WITH_CREDITS_MS end
end

local function take(account, field, amount)
  add(account, field, -amount)
  add(account, field == USED and USED_REFUNDED or field + 1, amount)
end

-- A period that was opened only to be read is not kept. Until it is used, `last` holds the account
-- that it would replace.
local function kept(account)
  return account.last or account
end

local function opened(last, limit, anchor, anchored_at, generation)
  local account = {last = last, stored_expiry = last.stored_expiry, unpack(last)}
  local start, ends_at = definitions('periods')(limit.period, anchor, max(now, anchored_at))
  account[1], account[USED], account[EXPIRY] = VERSION, 0, ends_at + KEPT_MS
  account[ANCHOR], account[ANCHORED_AT], account[GENERATION] = anchor, anchored_at, generation
  account[START], account[END] = max(start, anchored_at), ends_at
  account[REPAIR_ID] = account[REPAIR_ID] or 0
  for field = USED_REFUNDED, SPENT + 1 do account[field] = field >= SPENT and account[field] or 0 end
  add(account, SPENT, 0)
  return account
end

local function included_in(account)
  return account[USED] - account[CREDITS] - account[OVERAGE]
end

local function balance_of(account, limit)
  local balance = limit.granted - account[SPENT]
  return balance > 0 and balance or 0
end

local function read(account, limit)
  local size, balance = limit.size, limit.granted - account[SPENT]
  local of_quota = size - account[USED] + account[CREDITS] + account[OVERAGE]
  if of_quota < 0 then of_quota = 0 end
  local left = balance > 0 and of_quota + balance or of_quota
  account.used = size - (left < MOST_LEFT and left or MOST_LEFT)
  account.reset_at, account.of_quota = account[END], of_quota
end

-- Makes each quota's counter that of the running period.
local function bind(number, limits, at, first_key)
  at, operation_number = at + limits.billing_offset, number
  local quotas = limits.quotas
  for nth = 1, #quotas do
    local n = quotas[nth]
    local limit, index = limits[n], indexes[first_key + n]
    local anchor, anchored_at, generation = operations[at], operations[at + 1], operations[at + 2]
    local account = charged_by[index] and kept(counters[index]) or load(value_at(index))
    limit.granted, limit.position = operations[at + 2 + nth], n - 1
    if account then
      local stored = account[GENERATION] or -1
      if generation < stored then
        anchor, anchored_at, generation = account[ANCHOR], account[ANCHORED_AT], stored
      end
      if generation > stored or account[END] <= now then
        account = opened(account, limit, anchor, anchored_at, generation)
      elseif anchor ~= account[ANCHOR] and anchor ~= DEFAULT_ANCHOR then
        account = opened(account, limit, anchor, now, generation)
      end
      read(account, limit)
    end
    counters[index] = account
  end
end

local function test(account, limit, amount)
  if limit.allows_overage or account.used + amount <= limit.size then return 0 end
  return amount <= limit.size + balance_of(account, limit) and account[END] - now or NEVER
end

local function note_use(account, limit, start, ends_at, generation, used, credits, overage)
  if account.last then account.last = nil end
  add_use(operation_number, limit.position, start, ends_at, generation, used, credits, overage)
end

-- Returns the amount that was charged, and how much of it was credits and overage.
local function apply(account, limit, amount)
  if amount > MAX_TOTAL - account[USED] then amount = MAX_TOTAL - account[USED] end
  account[USED] = account[USED] + amount
  local credits, overage = 0, 0
  if amount > account.of_quota then
    credits = min(amount - account.of_quota, balance_of(account, limit))
    overage = amount - account.of_quota - credits
    -- The parts of `used` can't pass the largest total, and what is spent can't pass the grants.
    account[CREDITS], account[OVERAGE] = account[CREDITS] + credits, account[OVERAGE] + overage
    if credits > 0 then
      account[SPENT], account[EXPIRY] = account[SPENT] + credits, account[END] + KEPT_WITH_CREDITS_MS
    end
  end
  read(account, limit)
  note_use(
    account, limit, account[START], account[END], account[GENERATION], amount, credits, overage)
  return amount, credits, overage
end

-- In a reservation's charge, a use takes three parts. Each is a time and an amount: the period's
-- start and `used`, its end and `credits`, and the generation and `overage`.
local function refund(account, limit, charge, at, amount)
  local overage = min(amount, charge[at + 5])
  local credits = min(amount - overage, charge[at + 3])
  charge[at + 1], charge[at + 3], charge[at + 5] =
    charge[at + 1] - amount, charge[at + 3] - credits, charge[at + 5] - overage
  note_use(account, limit, charge[at], charge[at + 2], charge[at + 4], -amount, -credits, -overage)
  take(account, SPENT, min(credits, account[SPENT]))
  if charge[at] == account[START] and charge[at + 4] == account[GENERATION] then
    local included = min(amount - overage - credits, included_in(account))
    credits, overage = min(credits, account[CREDITS]), min(overage, account[OVERAGE])
    take(account, USED, included + credits + overage)
    take(account, CREDITS, credits)
    take(account, OVERAGE, overage)
  end
  read(account, limit)
end

-- Makes a reservation's charge hold `target`, and returns whether the account has changed.
local function correct(account, limit, charge, target, most_uses)
  local surplus, last = charge[1] - target, #charge
  local has_changed = surplus < 0 or (surplus > 0 and last >= 8)
  charge[1] = target
  if surplus < 0 then
    charge[last + 1], charge[last + 3], charge[last + 5] =
      account[START], account[END], account[GENERATION]
    charge[last + 2], charge[last + 4], charge[last + 6] = apply(account, limit, -surplus)
    for _ = 1, last > 6 * most_uses and 6 or 0 do table.remove(charge, 3) end
  end
  while surplus > 0 and last >= 8 do
    local held = charge[last - 4]
    refund(account, limit, charge, last - 5, min(held, surplus))
    for _ = 1, held <= surplus and 6 or 0 do table.remove(charge) end
    surplus, last = surplus - held, last - 6
  end
  return has_changed
end

local function dump(counter)
  local account = kept(counter)
  local expiry = account[EXPIRY] ~= account.stored_expiry and string.format('%d', account[EXPIRY])
  return pack(LAYOUT, unpack(account, 1, SPENT + 1)), expiry
end

local function repair(account, limit, fields)
  local start, generation, after_id, id, missed, known_included, known_spent = unpack(fields)
  if account[START] ~= start or account[GENERATION] ~= generation then return end
  if account[REPAIR_ID] ~= after_id then return end
  local most_included = max(limit.size, included_in(account), known_included)
  local most_spent = max(limit.granted, account[SPENT], known_spent)
  for n, amount in ipairs(missed) do add(account, n == 1 and USED or USED_REFUNDED + n - 2, amount) end
  local overspent = limit.takes_credits and max(account[SPENT] - most_spent, 0) or 0
  overspent = min(overspent, account[CREDITS])
  local excess = max(included_in(account) - most_included, 0)
  local credits = min(excess, max(limit.granted - account[SPENT], 0))
  for _, field in ipairs({CREDITS, SPENT}) do
    add(account, field, credits)
    take(account, field, overspent)
  end
  credits, account[REPAIR_ID] = credits - overspent, id
  add(account, OVERAGE, excess - credits)
  note_use(account, limit, start, account[END], generation, 0, credits, excess - credits)
  return true
end

return {
  bind = bind, load = load, test = test, apply = apply, correct = correct, dump = dump,
  repair = repair,
}
