import http_sf
import pytest

from tests.support.checks import check, limit
from tidegate._counters.opening import open_store

HOURLY, BURST = limit(500, 3_600_000, id="hourly"), limit(3, 1_500, id="burst", scope="tenant")


@pytest.fixture
def store(clock):
    clock.advance(200)
    return open_store("memory://", "open", 1, clock.time)


def test_an_allowed_check_describes_the_limit_with_the_least_left(store):
    assert check(store, HOURLY, BURST).headers == {
        "X-RateLimit-Limit": "3",
        "X-RateLimit-Remaining": "2",
        "X-RateLimit-Reset": "4102444802",
        "RateLimit-Policy": '"hourly";q=500;w=3600, "burst";q=3;w=2',
        "RateLimit": '"burst";r=2;t=2',
    }


def test_a_denial_describes_when_the_request_would_pass(store, clock):
    ten = limit(10, 60_000)
    check(store, ten, cost=4)
    clock.advance(18_800)
    check(store, ten, cost=5)
    verdict = check(store, ten, cost=3)
    assert (verdict.retry_after_ms, verdict.limits[0].reset_after_ms) == (41_200, 60_000)
    assert verdict.headers == {
        "X-RateLimit-Limit": "10",
        "X-RateLimit-Remaining": "1",
        "X-RateLimit-Reset": "4102444861",
        "Retry-After": "42",
        "RateLimit-Policy": '"a";q=10;w=60',
        "RateLimit": '"a";r=1;t=42',
    }


def test_no_retry_after_in_a_peek_or_when_waiting_cannot_help(store):
    check(store, BURST, cost=3)
    for cost in (0, 4):
        verdict = check(store, BURST, cost=cost)
        assert not verdict
        assert verdict.headers["RateLimit"] == '"burst";r=0;t=2'
        assert "Retry-After" not in verdict.headers


def test_the_ietf_fields_are_structured_lists(store):
    headers = check(store, HOURLY, BURST).headers
    assert http_sf.parse(headers["RateLimit-Policy"].encode(), tltype="list") == [
        ("hourly", {"q": 500, "w": 3600}),
        ("burst", {"q": 3, "w": 2}),
    ]
    assert http_sf.parse(headers["RateLimit"].encode(), tltype="list") == [
        ("burst", {"r": 2, "t": 2})
    ]
