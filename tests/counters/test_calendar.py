"""Calendar limits: their periods in Python and in Lua, and how they are written."""

import random
from datetime import UTC, datetime

import pytest

from tests.support.checks import DAY, check, limit
from tests.support.periods import ms, reference_period
from tidegate import Gate, Limit, TidegateError
from tidegate._core.periods import PERIODS, period_around, time_text


def calendar(size, period, anchor=None, **fields):
    return limit(size, algorithm="calendar", period=period, anchor=anchor, **fields)


def generated_cases(rng, count):
    """Anchors crowd at the ends of months, and times at the boundaries of their periods."""
    for _ in range(count):
        year, month = rng.choice([1970, 2000, 2024, 2027, 2100, 2400]), rng.randint(1, 12)
        first = ms(f"{year}-{rng.choice([3, month]):02}-01T00:00:00Z")
        anchor = first + rng.choice([-3, -2, -1, -1, 0, rng.randint(0, 27)]) * DAY
        anchor = time_text(max(anchor, 0) + rng.choice([0, 1_439, rng.randrange(1_440)]) * 60_000)
        period = rng.choice([*PERIODS, "month", "year"])
        at = ms("2100-01-01T00:00:00Z") + rng.randrange(320 * 365 * DAY)
        boundary = reference_period(period, anchor, at)[1]
        yield period, anchor, rng.choice([at, boundary - 1, boundary])


@pytest.mark.parametrize("count", [300, pytest.param(5_000, marks=pytest.mark.slow)])
def test_periods_agree_with_dateutil_in_python_and_lua(count, opener, shared_redis, clock):
    stores = opener("memory://"), opener(shared_redis.url)
    for number, (period, anchor, clock.ms) in enumerate(generated_cases(random.Random(1), count)):
        start, end = reference_period(period, anchor, clock.ms)
        assert period_around(period, ms(anchor), clock.ms) == (start, end)
        for store in stores:
            verdict = check(store, calendar(9, period, anchor), namespace=f"p{count}.{number}")
            (state,) = verdict.limits
            assert (state.reset_after_ms, state.window_ms) == (end - clock.ms, end - start)


def test_a_month_from_31_january_takes_the_last_day_of_a_short_month(store, clock):
    one, clock.ms = calendar(1, "month", "2104-01-31T00:00:00Z"), ms("2104-01-31T00:00:00Z")
    starts = []
    for _ in range(4):
        assert check(store, one)
        clock.advance(check(store, one).retry_after_ms)
        starts.append(time_text(clock.ms)[:10])
    assert starts == ["2104-02-29", "2104-03-31", "2104-04-30", "2104-05-31"]


@pytest.mark.parametrize(
    ("period", "end", "days"),
    [("day", "02-04", 1), ("week", "02-08", 7), ("month", "03-01", 28)],
)
def test_with_no_anchor_periods_start_on_monday_or_the_1st(period, end, days, opener, clock):
    clock.ms = ms("2100-02-03T10:00:00Z")
    headers = check(opener("memory://"), calendar(5, period)).headers
    assert int(headers["X-RateLimit-Reset"]) * 1000 == ms(f"2100-{end}T00:00:00Z")
    assert headers["RateLimit-Policy"] == f'"a";q=5;w={days * 86_400}'


def test_a_rate_can_name_a_period():
    yearly = Limit.parse("5,000,000,000/year", algorithm="calendar", name="api")
    assert (yearly.id, yearly.period, yearly.window_ms) == ("api-calendar.year", "year", 0)
    assert Gate().check(yearly, key="k").limits[0].remaining == 4_999_999_999


def test_an_anchor_is_cut_to_the_minute_in_utc():
    given = ("2030-01-31T14:05:59.9+02:00", datetime(2030, 1, 31, 12, 5, 7, tzinfo=UTC))
    assert {calendar(1, "day", each).anchor for each in given} == {"2030-01-31T12:05:00Z"}


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        ({"period": None}, "period"),
        ({"period": "hour"}, "period"),
        ({"window_ms": 1_000}, "window_ms"),
        ({"limit": 0}, "limit"),
        ({"algorithm": "fixed", "window_ms": 1_000}, "period"),
        *(
            ({"anchor": bad}, "anchor")
            for bad in ("2030-02-30T00:00:00Z", "2030-01-01T00:00:00", "1969-01-01T00:00:00Z", 5)
        ),
    ],
)
def test_a_bad_field_is_named(fields, field):
    with pytest.raises(TidegateError) as raised:
        Limit(**{"id": "a", "limit": 1, "algorithm": "calendar", "period": "day"} | fields)
    assert list(raised.value.details["fieldErrors"]) == [field]
