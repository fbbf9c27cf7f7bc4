import enum
import json
import uuid
from datetime import date
from decimal import Decimal

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tidegate import TidegateError
from tidegate._core.events import (
    MAX_DATA_BYTES,
    MAX_DATA_DEPTH,
    MAX_WRITTEN_DATA_BYTES,
    encode_data,
    is_same_data,
    published_event,
    type_warnings,
)

TENANT = "5f0c2f0e-7a54-4c57-9d0b-3a1c6f1e8b42"
GOOD = {"tenant_id": TENANT, "type": "invoice.paid", "data": {}}


def bad_fields(**changes):
    with pytest.raises(TidegateError) as caught:
        published_event(**GOOD | changes)
    assert caught.value.code == "VALIDATION_FAILED"
    return caught.value.details["fieldErrors"]


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


def test_python_values_are_encoded_with_their_keys_in_order():
    kind = enum.Enum("Kind", {"PAID": "invoice.paid"}, type=str).PAID
    one = published_event(**GOOD | {"id": TENANT.upper(), "data": {"b": (1, "é"), "a": None}})
    other = published_event(
        id=uuid.UUID(TENANT),
        tenant_id=TENANT.upper(),
        env="live",
        type=kind,
        data={"b": [1, "é"], "a": None},
    )
    assert one == other
    assert one.data == '{"b":[1,"é"],"a":null}'.encode()
    assert f"{other.type}" == "invoice.paid"


@given(
    st.recursive(
        st.none()
        | st.booleans()
        | st.integers()
        | st.floats(allow_nan=False, allow_infinity=False)
        | st.text(),
        lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
        max_leaves=10,
    )
)
def test_any_json_value_comes_back_as_it_was(value):
    encoded = encode_data(value)
    assert json.loads(encoded) == value
    assert encode_data(json.loads(encoded)) == encoded


@pytest.mark.parametrize(
    "kind", ["", "a.", ".a", "a..b", "a b", "a.b\n", "é", "a.*", "a" * 129, 5, "key.created"]
)
def test_a_bad_type_is_refused(kind):
    assert list(bad_fields(type=kind)) == ["type"]


@pytest.mark.parametrize(
    ("data", "place", "words"),
    [
        ({"lines": [{"total": Decimal(1)}]}, "data.lines.0.total", "not Decimal"),
        ({"due": date(2030, 1, 1)}, "data.due", "not date"),
        ([float("nan")], "data.0", "finite"),
        ({"by": {1: "x"}}, "data.by", "keys must be strings"),
        (b"{}", "data", "not bytes"),
        ("\ud800", "data", "surrogate"),
        ([10**5000], "data", "digits"),
    ],
)
def test_data_that_is_not_json_is_refused_with_its_place(data, place, words):
    assert words in bad_fields(data=data)[place][0]


def test_the_limits_on_data_are_exact():
    assert len(encode_data("é" * (MAX_DATA_BYTES // 2 - 1))) == MAX_DATA_BYTES
    assert "larger" in bad_fields(data="é" * (MAX_DATA_BYTES // 2 - 1) + "x")["data"][0]
    assert len(encode_data(nested(MAX_DATA_DEPTH))) == 2 * MAX_DATA_DEPTH
    assert "nested" in bad_fields(data=nested(MAX_DATA_DEPTH + 1))["data"][0]


def test_data_that_would_never_finish_encoding_is_refused():
    circle, billions = [], []
    circle.append(circle)
    for _ in range(12):
        billions = [billions] * 10
    assert "nested" in bad_fields(data=circle)["data"][0]
    assert "larger" in bad_fields(data=billions)["data"][0]


def test_every_bad_field_is_named():
    problems = bad_fields(tenant_id="acme", id=uuid.uuid4().hex, env="prod", type="", data={1})
    assert set(problems) == {"tenant_id", "id", "env", "type", "data"}


def test_spaces_and_escapes_do_not_count_towards_the_size_but_have_a_bound_of_their_own():
    def as_written(text):
        return {"data": msgspec.Raw(text.encode())}

    escaped = json.dumps("é" * (MAX_DATA_BYTES // 2 - 1))
    spaced = "[" + " " * (MAX_WRITTEN_DATA_BYTES - 2) + "]"
    for text in (escaped, spaced, "[" * MAX_DATA_DEPTH + "]" * MAX_DATA_DEPTH):
        assert published_event(**GOOD | as_written(text)).data == text.encode()
    for text, words in [
        (escaped[:-1] + 'x"', "larger than 256 KB"),
        ("9" * (MAX_DATA_BYTES + 1), "larger than 256 KB"),
        ("0." + "9" * MAX_DATA_BYTES, "larger than 256 KB"),
        ("[ " + spaced[1:], "larger than 1,000 KB"),
        (json.dumps(nested(MAX_DATA_DEPTH + 1)), "more than 32 levels"),
    ]:
        assert words in bad_fields(**as_written(text))["data"][0]


@pytest.mark.parametrize(
    ("one", "other", "is_same"),
    [
        ('{"b": [1.50, "\\u00e9"], "a": 1e2}', '{"a":100.0,"b":[1.5,"é"]}', True),
        ("1.0", "1.000000000000000001", False),
        ("9007199254740993", "9007199254740992", False),
        ("1", "true", False),
        ("1", "1.0", False),
        ("[]", "{}", False),
        ("[1, 2]", "[2, 1]", False),
        ('{"a": 1, "a": 2}', '{"a": 2, "a": 1}', False),
        ("1e99999999999999999999", "2e99999999999999999999", False),
    ],
)
def test_a_repeat_may_be_spelled_differently_but_not_differ_in_any_digit(one, other, is_same):
    assert is_same_data(one.encode(), other.encode()) == is_same


@pytest.mark.parametrize(
    ("typed", "nearest"),
    [
        ("limit.exceded", "limit.exceeded"),
        ("LIMIT_EXCEEDED", "limit.exceeded"),
        ("rate_limit.exceeded", "limit.exceeded"),
        ("limit.hit", "limit.exceeded"),
        ("api_key.revoked", "key.revoked"),
        ("tenant.plan.changed", "tenant.plan_changed"),
        *((own, None) for own in ("key.rotated", "user.created", "job.failed", "invoice.paid")),
    ],
)
def test_a_type_that_is_nearly_tidegate_s_own_gets_a_warning(typed, nearest):
    hints = [warning.rpartition(" ")[2] for warning in type_warnings([typed])]
    assert hints == ([f"{nearest}?"] if nearest else [])
