import enum
import json
import uuid
from datetime import date
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tidegate import TidegateError
from tidegate._core.events import MAX_DATA_BYTES, MAX_DATA_DEPTH, encode_data, published_event

TENANT = "5f0c2f0e-7a54-4c57-9d0b-3a1c6f1e8b42"
GOOD = {"tenant_id": TENANT, "type": "invoice.paid", "data": {}}


def bad_fields(**changes):
    with pytest.raises(TidegateError) as caught:
        published_event(**GOOD | changes)
    assert caught.value.code == "VALIDATION_FAILED"
    return caught.value.details["fieldErrors"]


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


def test_the_same_content_has_one_spelling():
    kind = enum.Enum("Kind", {"PAID": "invoice.paid"}, type=str).PAID
    one = published_event(**GOOD | {"id": TENANT.upper(), "data": {"b": (1, "é"), "a": None}})
    other = published_event(
        id=uuid.UUID(TENANT),
        tenant_id=TENANT.upper(),
        env="live",
        type=kind,
        data={"a": None, "b": [1, "é"]},
    )
    assert one == other
    assert one.data == '{"a":null,"b":[1,"é"]}'.encode()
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
