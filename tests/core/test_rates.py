import pytest

from tidegate import Limit, TidegateError
from tidegate._core.rates import Rate, parse_rates

SECOND, MINUTE, HOUR, DAY = 1_000, 60_000, 3_600_000, 86_400_000


@pytest.mark.parametrize(
    ("text", "rates"),
    [
        ("100/minute", [(100, MINUTE)]),
        ("10 per hour", [(10, HOUR)]),
        ("5/30s", [(5, 30 * SECOND)]),
        ("100/5m", [(100, 5 * MINUTE)]),
        ("100/300", [(100, 300 * SECOND)]),
        ("1,000 / Day", [(1000, DAY)]),
        ("1_000_000/month", [(1_000_000, 30 * DAY)]),
        ("1\N{NO-BREAK SPACE}000 requests PER 2 Hours", [(1000, 2 * HOUR)]),
        ("10000/mo; 5/2 wks", [(10_000, 30 * DAY), (5, 14 * DAY)]),
        ("10000/M", [(10_000, MINUTE)]),
        ("5/1500ms", [(5, 1_500)]),
        ("100 calls an hour, 5 every 30s", [(100, HOUR), (5, 30 * SECOND)]),
        ("9 tokens a day", [(9, DAY, "tokens")]),
        ("500/7days", [(500, 7 * DAY)]),
        ("10/second; 500/hour;", [(10, SECOND), (500, HOUR)]),
        ("10/s,1,000/h | 2000/d", [(10, SECOND), (1000, HOUR), (2000, DAY)]),
        ("100/300,500/h", [(100, 300 * SECOND), (500, HOUR)]),
        ("\t10/sec\r\n20/min\r\n", [(10, SECOND), (20, MINUTE)]),
    ],
)
def test_rates_as_people_write_them(text, rates):
    assert parse_rates(text) == [Rate(*each) for each in rates]


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("1 per hour; 10 perr day", "'10 perr day'"),
        ("2/minuet", "'minuet'; did you mean 'minute'"),
        ("1,00/hour", "'1,00/hour'"),
        ("1.000/hour", "'1.000/hour'"),
        ("-1/hour", "'-1/hour'"),
        ("5/", "'5/'"),
        ("5", "'5'"),
        ("0/hour", "count in '0/hour'"),
        ("1000000001/hour", "count"),
        ("1/year", "31 days"),
        ("1/0s", "1 second"),
        ("5/500ms", "must be from 1 second"),
        ("5/yr", "31 days"),
        ("2 reqests/minute", "did you mean 'requests'"),
        ("5/monht", "did you mean 'month'"),
        ("5/huors", "did you mean 'hour'"),
        *((f"5/{word}", "use second, minute") for word in ("microsecond", "weekday", "mi")),
        ("10k/hour", "in full"),
        ("0.5/second", "the count is a whole number"),
        ("5/1.5h", "the window is a whole number"),
        (" ; ", "empty"),
        ("1/s;" * 300, "at most 1,000 characters"),
    ],
)
def test_a_bad_rate_names_its_bad_part(text, named):
    with pytest.raises(TidegateError) as caught:
        Limit.parse(text)
    assert (caught.value.code, caught.value.status) == ("VALIDATION_FAILED", 400)
    assert named in caught.value.details["fieldErrors"]["rate"][0]


def test_ids_leave_out_the_size_only_when_named():
    assert Limit.parse("50/60s", name="search").id == "search.1m"
    assert Limit.parse("50/90s", name="search").id == "search.90s"
    assert Limit.parse("50/month", name="search").id == "search.30d"
    assert Limit.parse("5/minute").id == "key-5.1m"
    assert Limit.parse("5/minute", scope="tenant").id == "tenant-5.1m"


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *(("id", value) for value in ("", "A", "-a", "a\n", "a" * 65, 1)),
        *(("limit", value) for value in (0, 1_000_000_001, True, "1")),
        *(("window_ms", value) for value in (999, 2_678_400_001)),
        *(("cost", value) for value in (0, 1001)),
        ("algorithm", "leaky"),
        ("scope", "ip"),
    ],
)
def test_a_limit_checks_its_fields(field, value):
    with pytest.raises(TidegateError) as caught:
        Limit(**{"id": "a", "limit": 1, "window_ms": 1000, field: value})
    assert list(caught.value.details["fieldErrors"]) == [field]


def test_a_limit_is_frozen_and_keyword_only():
    with pytest.raises(TypeError):
        Limit("a", 1, 1000)
    with pytest.raises(AttributeError):
        Limit.parse("1/s").limit = 2
