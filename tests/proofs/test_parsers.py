"""Rates, policies and forwarded addresses: any input is read rightly, or refused with a code."""

import json
from ipaddress import ip_address
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.proofs.grammar import many, soup
from tidegate import Policy, TidegateError
from tidegate._core.addresses import address_subject, client_address, parse_networks
from tidegate._core.policy import BUILT_IN_POLICY, parse_policy, resolve
from tidegate._core.rates import Rate, parse_rates, window_name
from tidegate._server.hot.forwarded import forwarded_request

UNITS = {"s": 1, "Second": 1, "min": 60, "minutes": 60, "HOUR": 3_600, "d": 86_400}
RATE_SOUP = soup("1", "0", "1,000", "9" * 30, "/", " per ", "5/", "s", "day", ";", ",", "٣", "²")


@st.composite
def written_rates(draw):
    size, times = draw(st.integers(1, 10**9)), draw(st.integers(1, 31))
    unit = draw(st.sampled_from(list(UNITS)))
    count = format(size, draw(st.sampled_from(["", ",", "_"])))
    per = draw(st.sampled_from(["/", " / ", " per ", " requests PER\t"]))
    return f"{count}{per}{times if times > 1 else ''}{unit}", (size, times * UNITS[unit] * 1_000)


@many
@given(
    st.lists(written_rates(), min_size=1, max_size=4), st.sampled_from([";", ",", " | ", "\r\n"])
)
def test_a_rate_is_read_as_it_was_meant(rates, separator):
    assert parse_rates(separator.join(text for text, _ in rates)) == [
        Rate(*rate) for _, rate in rates
    ]


@many
@given(RATE_SOUP | st.tuples(written_rates(), RATE_SOUP).map(lambda pair: pair[0][0] + pair[1]))
def test_any_text_is_a_rate_in_bounds_or_is_refused_in_words(text):
    try:
        rates = parse_rates(text)
    except ValueError as refusal:
        assert type(refusal) is ValueError and str(refusal).encode()
        return
    for size, window_ms, unit, *_ in rates:
        assert 1 <= size <= (10**15 if unit else 10**9) and 1_000 <= window_ms <= 31 * 86_400_000
        assert parse_rates(f"{size} {unit or ''}/{window_name(window_ms)}") == [
            Rate(size, window_ms, unit)
        ]


POLICY_FILE = (Path(__file__).parents[2] / "examples/tidegate.toml").read_bytes()
POLICIES = [parse_policy(POLICY_FILE).document(), BUILT_IN_POLICY.document()]
NAMES = st.sampled_from(["limits", "ip", "cost", "caps", "exempt", "public", "on_failure", "id"])
NAMES |= soup("GET ", "* ", "/", "/a", "{id}", "{p:path}", "<int:id>", "{", "%2F", "..", "*")
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | RATE_SOUP | st.just("5/minute"),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(NAMES, inner, max_size=2),
    max_leaves=3,
)


def containers(value):
    if isinstance(value, dict | list) and value:
        yield value
        for each in value.values() if isinstance(value, dict) else value:
            yield from containers(each)


def assert_read_or_refused(read, given):
    try:
        policy = read(given)
    except TidegateError as refusal:
        assert refusal.code == "VALIDATION_FAILED" and refusal.details["fieldErrors"]
        assert json.dumps([refusal.message, refusal.details], ensure_ascii=False).encode()
        return
    assert parse_policy(json.dumps(policy.document(), ensure_ascii=False).encode()) == policy
    for plan in (None, *policy.plans):
        resolve(policy, plan)


@settings(max_examples=300)
@given(st.sampled_from(POLICIES), st.data())
def test_a_policy_with_any_one_change_is_refused_or_survives_storage(policy, data):
    policy = json.loads(json.dumps(policy))
    every = list(containers(policy))
    place = every[data.draw(st.integers(0, len(every) - 1))]
    name = data.draw(st.sampled_from(list(place) if isinstance(place, dict) else range(len(place))))
    if isinstance(place, dict) and data.draw(st.booleans()):
        place[data.draw(NAMES)] = place.pop(name)
    else:
        place[name] = data.draw(VALUES)
    assert_read_or_refused(Policy.from_dict, policy)


@settings(max_examples=300)
@given(st.sampled_from([POLICY_FILE, json.dumps(POLICIES[0]).encode()]), st.data())
def test_a_damaged_policy_file_is_refused_or_survives_storage(file, data):
    start = data.draw(st.integers(0, len(file)))
    words = [b"\\ud800", b"\\u0000", b"9" * 5_000, b"[" * 2_000, b"1e999", b"nan", b"1979-05-27"]
    patch = data.draw(st.binary(max_size=3) | st.sampled_from(words))
    end = start + data.draw(st.integers(0, 12))
    assert_read_or_refused(parse_policy, file[:start] + patch + file[end:])


TRUSTED = parse_networks(["10.0.0.0/8", "fd00::/8"])
PROXIES = st.ip_addresses(network="10.0.0.0/8") | st.ip_addresses(network="fd00::/8")
CLIENTS = st.ip_addresses(network="192.0.2.0/24") | st.ip_addresses(network="2001:db8::/32")
HOP_SOUP = soup("10.0.0.1", "192.0.2.1", "::", "ffff:", "[", "]", ":80", ",", " ", "%1", "unknown")


@st.composite
def hops(draw, addresses):
    address = draw(addresses)
    forms = ["{}", "{}:4711", "::ffff:{}"] if address.version == 4 else ["{}", "[{}]", "[{}]:80"]
    return draw(st.sampled_from(forms)).format(address), address


@many
@given(HOP_SOUP, hops(CLIENTS), st.lists(hops(PROXIES), max_size=3), PROXIES)
def test_nothing_that_a_client_writes_changes_its_address(forged, client, proxies, peer):
    header = ", ".join([forged, client[0], *(text for text, _ in proxies)])
    assert client_address(str(peer), header, TRUSTED) == client[1]
    assert client_address(str(client[1]), forged, TRUSTED) == client[1]


@many
@given(HOP_SOUP)
def test_any_header_from_a_proxy_gives_an_address_with_a_short_name(header):
    address = client_address("10.0.0.9", header, TRUSTED)
    assert ip_address(str(address)) == address
    assert len(address_subject(address)) <= 16 and address_subject(address).isascii()


HEADERS = st.tuples(
    st.sampled_from([b"x-forwarded-uri", b"x-original-url", b"x-forwarded-method"]),
    st.binary(max_size=8)
    | soup("http://", "[", "/", "//", "..", "%", "%2f", "?", "#", "a").map(
        lambda text: text.encode(errors="surrogatepass")
    ),
)


@many
@given(st.lists(HEADERS, max_size=3))
def test_any_forwarded_request_has_a_path_or_is_refused(headers):
    scope = {"method": "GET", "raw_path": b"/v1/forward-auth/p", "headers": headers}
    try:
        assert forwarded_request(scope).path.startswith("/")
    except TidegateError as refusal:
        assert refusal.code == "VALIDATION_FAILED" and len(headers) > 1
