-- A fixed window over a day, week, month or year. Its twin is `_core/algorithms/calendar.py`.
-- Its value is a fixed window's.

local calendar = definitions('fixed', now)

local function period_end(limit, at)
  local _, ends_at = definitions('periods')(limit.period, limit.anchor, at)
  return ends_at
end

function calendar.apply(counter, limit, amount)
  if counter.is_new and counter.used == 0 then counter.reset_at = period_end(limit, now) end
  counter.used = counter.used + amount
end

function calendar.refund(counter, limit, amount, charged_at)
  if period_end(limit, charged_at) ~= counter.reset_at then return end
  counter.used = math.max(counter.used - amount, 0)
  return true
end

return calendar
