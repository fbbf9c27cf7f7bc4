"""Buckets, units and shadows, as they are written and as their ids are made."""

import pytest

from tidegate import Limit, TidegateError
from tidegate._core.limits import decode_limit, encode_limit, set_problem
from tidegate._core.rates import parse_rates, rate_text

USUAL = {"id": "a", "limit": 5, "window_ms": 1_000}


@pytest.mark.parametrize(
    ("text", "rates"),
    [
        ("10/second burst 50", [(10, 1_000, None, 50)]),
        (
            "10 per Second, Burst 1,000; 5/hour",
            [(10, 1_000, None, 1_000), (5, 3_600_000, None, None)],
        ),
        ("1/s burst 5, 2/m", [(1, 1_000, None, 5), (2, 60_000, None, None)]),
        ("200,000 Tokens/minute", [(200_000, 60_000, "tokens", None)]),
        ("1 000 gpt-4o_in per 30s burst 2_000", [(1_000, 30_000, "gpt-4o_in", 2_000)]),
        ("5 permits / day", [(5, 86_400_000, "permits", None)]),
        ("5 call-minutes/day", [(5, 86_400_000, "call-minutes", None)]),
        ("1,000 Concurrent requests, 5/s", [(1_000, 0, None, None), (5, 1_000, None, None)]),
        ("5 calls/day", [(5, 86_400_000, None, None)]),
        ("999,999,999,999,999 bytes/month", [(10**15 - 1, 2_592_000_000, "bytes", None)]),
    ],
)
def test_a_rate_may_have_a_unit_and_a_burst(text, rates):
    assert [rate[:4] for rate in parse_rates(text)] == rates


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("10k/hour", "is not a rate"),
        ("1 million/day", "count in full"),
        ("5 times per minute", "is not a rate"),
        ("8 concurrent/second", "has no window"),
        ("0 concurrent", "the count in"),
        ("10/second burst", "is not a rate"),
        ("10/second burst 0", "the burst in"),
        ("10/second burst 1000000001", "the burst in"),
        ("1000000000000000 bytes/day", "the count in"),
        ("10 bucket/second", "the unit in"),
        ("10 tökens/second", "the unit in"),
        ("Unlimited", "whole `limits` of a plan"),
    ],
)
def test_a_bad_rate_names_its_cause(text, cause):
    with pytest.raises(ValueError, match=cause):
        parse_rates(text)


@pytest.mark.parametrize(
    ("fields", "place"),
    [
        ({"burst": 5}, "burst"),
        ({"burst": 5, "algorithm": "fixed"}, "burst"),
        *(({"burst": bad, "algorithm": "bucket"}, "burst") for bad in (0, True, 1.5, 10**9 + 1)),
        *(({"unit": bad}, "unit") for bad in ("", "Tokens", "1a", "bucket", "a\n", 5, ["a"])),
        ({"unit": "tokens", "cost": 2}, "cost"),
        ({"window_ms": 0}, "window_ms"),
        ({"algorithm": "concurrent"}, "window_ms"),
        ({"algorithm": "concurrent", "window_ms": 0, "unit": "tokens"}, "unit"),
        ({"algorithm": "concurrent", "window_ms": 0, "cost": 1}, "cost"),
        ({"unit": "tokens", "limit": 10**15}, "limit"),
        ({"unit": "requests", "limit": 10**9 + 1}, "limit"),
        *(({"shadow": bad}, "shadow") for bad in (0, 1, "true")),
    ],
)
def test_a_bad_field_is_named(fields, place):
    encoded = USUAL | {"algorithm": "sliding", "scope": "key"} | fields
    for make in (lambda: Limit(**encoded), lambda: decode_limit(encoded)):
        with pytest.raises(TidegateError) as raised:
            make()
        assert list(raised.value.details["fieldErrors"]) == [place]


def test_a_burst_in_a_rate_cannot_go_with_another_algorithm():
    for algorithm in ("sliding", "fixed"):
        with pytest.raises(TidegateError, match="burst: is only for"):
            Limit.parse("10/second burst 50", algorithm=algorithm)
    assert Limit.parse("10/second", algorithm="bucket") == Limit.parse("10/second burst 10")
    assert Limit(**USUAL, unit="requests") == Limit(**USUAL)


@pytest.mark.parametrize(
    ("rate", "options", "id_"),
    [
        ("5/minute", {}, "key-5.1m"),
        ("5 tokens/minute", {}, "key-5-tokens.1m"),
        ("5/second burst 9", {}, "key-5.9-bucket.1s"),
        ("8 concurrent", {}, "key-8.concurrent"),
        ("8 concurrent", {"name": "key", "shadow": True}, "shadow-key.concurrent"),
        ("5/minute", {"shadow": True}, "shadow-key-5.1m"),
        ("5/minute", {"shadow": True, "name": "chat"}, "shadow-chat.1m"),
        ("5 tokens/minute burst 9", {"name": "chat"}, "chat-tokens.bucket.1m"),
    ],
)
def test_generated_ids_and_the_codec(rate, options, id_):
    limit = Limit.parse(rate, **options)
    assert limit.id == id_
    assert decode_limit(encode_limit(limit)) == limit
    assert rate_text(encode_limit(limit)) == rate + " (shadow)" * limit.shadow


def test_a_generated_id_that_would_be_too_long_stays_distinct():
    ids = {Limit.parse(f"5 {'a' * 23}{end}/day", name="n" * 60).id for end in "xy"}
    assert len(ids) == 2 and {len(each) for each in ids} == {64}


def test_a_check_has_8_limits_for_each_unit_and_32_in_all():
    def limits(*counts):
        units = (None, "a", "b", "c", "d")
        return [
            Limit(**USUAL | {"id": f"{index}-{n}"}, unit=units[index])
            for index, count in enumerate(counts)
            for n in range(count)
        ]

    assert set_problem(limits(8, 8, 8, 8)) is None
    assert "8 limits with no unit" in set_problem(limits(9, 1))
    assert "8 limits on a" in set_problem(limits(1, 9))
    assert "at most 32" in set_problem(limits(8, 8, 8, 8, 1))
