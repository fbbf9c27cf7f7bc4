-- Works out calendar periods. Its twin is `_core/periods.py`.
-- It returns a function from a period's name, an anchor and a time, to that period's start and end.

local DAY, floor = 86400000, math.floor

-- Months are numbered from March of the year 0, so that a leap day is the last day of its year.
local function first_day_of(month)
  local year = floor(month / 12)
  local leap_days = floor(year / 4) - floor(year / 100) + floor(year / 400)
  return 365 * year + leap_days + floor((153 * (month % 12) + 2) / 5) - 719468
end

local function month_of(day)
  local month = floor((day + 719468) / 30.436875) + 1 -- An average month, so this is at most 2 over.
  while first_day_of(month) > day do month = month - 1 end
  return month
end

return function(period, anchor, at)
  if period == 'day' or period == 'week' then
    local length = period == 'day' and DAY or 7 * DAY
    local start = at - (at - anchor) % length
    return start, start + length
  end
  local anchor_day = floor(anchor / DAY)
  local anchor_month = month_of(anchor_day)
  local days_in = anchor_day - first_day_of(anchor_month)

  local function boundary(month)
    local day = math.min(first_day_of(month) + days_in, first_day_of(month + 1) - 1)
    return day * DAY + anchor % DAY
  end

  local step, month = period == 'month' and 1 or 12, month_of(floor(at / DAY))
  month = month - (month - anchor_month) % step
  local near = boundary(month)
  if near <= at then return near, boundary(month + step) end
  return boundary(month - step), near
end
