"""Buckets, units, quotas and reservations' strings: any input is read rightly, or is refused."""

import base64
import json

from hypothesis import given
from hypothesis import strategies as st

from tests.proofs.grammar import damaged, many, soup
from tests.proofs.test_parsers import assert_read_or_refused
from tests.support.checks import check_body, wire_limit
from tests.support.clock import Clock
from tidegate import Policy, TidegateError
from tidegate._core.rates import Rate, parse_rates
from tidegate._counters.opening import open_store
from tidegate._server.hot.rendering import render_applied, render_with_applied
from tidegate._server.hot.reservation_parsing import parse_adjustment, parse_reserve

WINDOWS = {"second": 1_000, "MIN": 60_000, "2 hours": 7_200_000, "day": 86_400_000}
PERIODS = {"day": "day", "wk": "week", "Month": "month", "mo": "month", "1 year": "year"}
UNITS = st.sampled_from([None, "tokens", "gpt-4o_tokens", "x" * 24, "burst-credits", "pages"])
SOUP = soup(
    *("0", "5", "1,000", "9" * 16, " ", "/", " per ", " a ", "tokens", "month", "year", "second"),
    *(" burst ", ",", ";", " concurrent", "unlimited", "5/", "10 tokens/", "K", "\u212a", "İ"),
)


@st.composite
def written(draw, lengths, least):
    def count(number):
        return format(number, draw(st.sampled_from(["", ",", "_"])))

    unit, length = draw(UNITS), draw(st.sampled_from(list(lengths)))
    sizes = st.integers(least, 10**15 - 1 if unit or not least else 10**9)
    size, burst = draw(sizes), draw(st.none() | sizes) if least else None
    text = count(size) + (f" {draw(st.sampled_from([unit, unit.upper()]))}" if unit else "")
    text += draw(st.sampled_from(["/", " / ", " per ", " every "])) + length
    if burst:
        text += draw(st.sampled_from([" burst ", ", burst ", " BURST\u00a0"])) + count(burst)
    if least:
        return text, Rate(size, lengths[length], unit, burst)
    return text, Rate(size, 0, unit, None, lengths[length])


SLOTS = st.integers(1, 10**9).map(lambda size: (f"{size:,} concurrent", Rate(size, 0)))
SEPARATORS = st.sampled_from([";", ", ", " | ", "\r\n"])


@many
@given(st.lists(written(WINDOWS, 1) | SLOTS, min_size=1, max_size=4), SEPARATORS)
def test_buckets_units_and_slots_are_read_as_they_were_meant(rates, separator):
    assert parse_rates(separator.join(text for text, _ in rates)) == [rate for _, rate in rates]


@many
@given(st.lists(written(PERIODS, 0), min_size=1, max_size=4), SEPARATORS)
def test_a_quota_is_read_as_it_was_meant(rates, separator):
    text = separator.join(text for text, _ in rates)
    assert parse_rates(text, by_calendar=True) == [rate for _, rate in rates]


NAMES = ("rate", "limit", "unit", "period", "anchor", "overage", "notify", "burst", "shadow", "id")
NAMES += ("algorithm", "window_ms", "scope", "cost", "name")
WORDS = ("tokens", "month", "allow", "calendar", "bucket", "concurrent", "tenant", "5/month", "")
TIMES = ("2024-01-31T00:00:00Z", "0001-01-01T00:00:00+23:59", "9999-12-31T23:59:59-23:59")
SCALARS = st.none() | st.booleans() | st.floats() | st.sampled_from(WORDS + TIMES) | SOUP
SCALARS |= st.sampled_from([-1, 0, 1, 100, 101, 1_000, 10**15 - 1, 10**15, 2**64])
FIELDS = st.dictionaries(
    st.sampled_from(NAMES), SCALARS | st.lists(SCALARS, max_size=2) | st.just({}), max_size=2
)
TABLES = [
    {"rate": "10 tokens/month"},
    {"rate": "10/second burst 50"},
    {"limit": 5, "period": "month"},
    {"limit": 5, "algorithm": "calendar", "period": "week"},
]


@many
@given(
    st.sampled_from(["limits", "quotas"]),
    SOUP | st.builds(dict.__or__, st.sampled_from(TABLES), FIELDS),
)
def test_any_limit_or_quota_is_refused_or_survives_storage(kind, entry):
    assert_read_or_refused(Policy.from_dict, {"units": ["tokens"], "plans": {"a": {kind: [entry]}}})


LIMITS = [
    wire_limit(id="a", unit="tokens", limit=100),
    wire_limit(id="b", algorithm="bucket", burst=9),
    {"id": "c", "limit": 1, "algorithm": "concurrent", "scope": "tenant"},
    {"id": "d", "limit": 50, "algorithm": "calendar", "period": "month", "scope": "tenant"},
]
QUOTA = {"id": "quota.month", "limit": 5, "algorithm": "calendar", "period": "month"}
QUOTA |= {"scope": "tenant", "overage": "allow"}


def packed(value):
    return base64.urlsafe_b64encode(json.dumps(value).encode()).decode().rstrip("=")


@st.composite
def altered(draw, string):
    """The string with damage anywhere, or with well-formed limits or billing swapped in."""
    if draw(st.booleans()):
        return draw(damaged(st.just(string.encode()), ".", "=", "\n", "é", "A" * 30_000)).decode(
            "latin-1"
        )
    limits = [
        draw(st.sampled_from([*LIMITS, QUOTA])) | draw(FIELDS)
        for _ in range(draw(st.integers(0, 2)))
    ]
    parts = [*string.split(".")[:6], packed(limits)]
    parts[4:6] = [draw(st.sampled_from([subject, ""])) for subject in parts[4:6]]
    billing = st.dictionaries(st.sampled_from(["anchor_ms", "generation", "granted"]), SCALARS)
    return ".".join(parts + draw(st.lists((billing | st.lists(SCALARS)).map(packed), max_size=1)))


@many
@given(st.sampled_from(["amend", "settle", "cancel", "renew"]), st.data())
def test_an_altered_reservation_is_refused_or_changes_nothing(kind, data):
    def send(kind, string):
        body = {"reservation": string} | (
            {"amounts": {"tokens": 1}} if kind in ("amend", "settle") else {}
        )
        result = store.run(parse_adjustment(kind, "w", json.dumps(body).encode()))
        render = render_with_applied if kind == "amend" else render_applied
        return json.loads(render(result))["applied"]

    store = open_store("memory://", "closed", 10, Clock().time)
    body = check_body(limits=LIMITS, amounts={"tokens": 60})
    reserve = parse_reserve("w", json.dumps(body).encode())
    assert store.run(reserve).allowed
    string = data.draw(altered(reserve.hold.token))
    if string != reserve.hold.token:
        try:
            assert not send(kind, string)
        except TidegateError as refusal:
            assert refusal.code == "VALIDATION_FAILED" and refusal.details["fieldErrors"]
    assert send("settle", reserve.hold.token)
