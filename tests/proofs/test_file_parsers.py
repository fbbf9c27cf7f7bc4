"""CSVs of keys and access logs: any file is read rightly, or is refused with a code."""

import csv
import gzip
import hashlib
import io
import json
from datetime import UTC, datetime, timedelta, timezone
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.proofs.grammar import damaged, many
from tests.support.cli import invoke
from tidegate import TidegateError
from tidegate._cli.key_file import read_key_file
from tidegate._cli.replay.formats import Fields
from tidegate._cli.replay.logs import Logs

pytestmark = pytest.mark.slow

TEXT = st.text("ab é☃,;|\t\"'\n=", max_size=8).map(lambda text: f"x{text}y")
ZONES = st.sampled_from(
    [UTC, timezone(timedelta(hours=5, minutes=30)), timezone(-timedelta(hours=8))]
)
MOMENTS = st.integers(1_600_000_000, 1_600_000_050).flatmap(
    lambda second: ZONES.map(lambda zone: datetime.fromtimestamp(second, zone))
)
ROWS = st.fixed_dictionaries(
    {
        "key": st.uuids().map("sk_{}".format),
        "external_id": TEXT,
        "name": TEXT,
        "expires_at": MOMENTS,
        "permissions": st.lists(st.sampled_from(["read", "write", "orders.list"]), min_size=1),
        "metadata": st.dictionaries(TEXT, TEXT, max_size=2),
    }
)


@st.composite
def key_files(draw):
    """A file as some program would save it, and the rows that it holds."""
    rows, text = draw(st.lists(ROWS, min_size=1, max_size=3)), io.StringIO()
    names = draw(st.permutations(list(rows[0])))
    writer = csv.writer(
        text,
        delimiter=draw(st.sampled_from(",;\t|")),
        quoting=draw(st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])),
        lineterminator=draw(st.sampled_from(["\n", "\r\n"])),
    )
    writer.writerow(map(draw(st.sampled_from([str, str.upper, str.title])), names))
    for row in rows:
        cells = row | {"metadata": json.dumps(row["metadata"])}
        cells["permissions"] = draw(st.sampled_from([" ".join, ", ".join, json.dumps]))(
            row["permissions"]
        )
        writer.writerow(cells[name] for name in names)
    return text.getvalue().encode(draw(st.sampled_from(["utf-8", "utf-8-sig"]))), rows


@many
@given(key_files())
def test_a_csv_of_keys_is_read_as_it_was_written(file):
    data, rows = file
    for read, row in zip(read_key_file(data).keys, rows, strict=True):
        assert read.pop("hash") == hashlib.sha256(row.pop("key").encode()).hexdigest()
        assert read == row | {"expires_at": row["expires_at"].astimezone(UTC).isoformat()}


CSV_WORDS = ('"', ",", "\n", "\r", "\0", "²", "٣", "\ufeff", "9" * 5_000, "[" * 2_000, "1e999")
CSV_WORDS += ("\\ud800", "01/02/2030", "0001-01-01T00:00+23:59", "NaN", "hash", "x" * 140_000)


@many
@given(damaged(key_files().map(lambda file: file[0]), *CSV_WORDS))
def test_a_damaged_csv_is_refused_with_its_place_or_gives_keys_that_can_be_sent(data):
    try:
        file = read_key_file(data)
    except TidegateError as refusal:
        assert refusal.code == "VALIDATION_FAILED"
        assert all(place.startswith(("line ", "FILE")) for place in refusal.details["fieldErrors"])
        return
    assert json.dumps(file.keys, ensure_ascii=False, allow_nan=False).encode()
    assert all(len(key["hash"]) in (64, 128) for key in file.keys)


REQUESTS = st.tuples(
    MOMENTS,
    st.sampled_from(["GET", "POST"]),
    st.text('ab/ é"\\%?', max_size=6).map("/p{}".format),
    st.ip_addresses().map(str),
    st.sampled_from([200, 404, 500]),
    st.text('ab é"\\', max_size=4).map("k{}y".format),
)


def nginx_line(at, method, path, ip, status, key):
    escaped = "".join(
        chr(b) if 32 <= b < 127 and b not in b'"\\' else f"\\x{b:02X}" for b in key.encode()
    )
    time, request = f"{at:%d/%b/%Y:%H:%M:%S %z}", f"{method} {quote(path)}?a=1 HTTP/1.1"
    return f'{ip} - - [{time}] "{request}" {status} 5 "-" "curl/8" key="{escaped}"'


def json_line(at, method, path, ip, status, key):
    request = {"method": method, "uri": quote(path), "client_ip": ip}
    return json.dumps({"ts": at.timestamp(), "request": request, "status": status, "key": key})


@st.composite
def log_files(draw):
    requests = draw(st.lists(REQUESTS, min_size=1, max_size=3))
    lines = [draw(st.sampled_from([nginx_line, json_line]))(*each) for each in requests]
    return draw(st.sampled_from(["\n", "\r\n", "\n\n"])).join(lines).encode(), requests


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("logs")
    (folder / "policy.toml").write_text('[default]\nlimits = "1/minute"\nip = "2/minute"\n')
    return folder


@many
@given(log_files(), st.sampled_from([bytes, gzip.compress]))
def test_a_log_is_read_as_it_was_written(folder, file, stored):
    data, requests = file
    (folder / "log").write_bytes(stored(data))
    logs = Logs([str(folder / "log")], Fields(key="key"), lambda _: None)
    assert [(e.at_ms, e.method, e.path, e.ip, e.status, e.key) for e in logs] == [
        (at.timestamp() * 1000, *rest) for at, *rest in sorted(requests, key=lambda each: each[0])
    ]


LOG_WORDS = (
    '"',
    "\\",
    "\n",
    "\0",
    "²",
    "٣",
    "%",
    "%00",
    "%ff",
    "//",
    "http://[",
    "*",
    "[]",
    "null",
)
LOG_WORDS += (
    "\\ud800",
    "\\u0000",
    "9" * 5_000,
    "[" * 2_000,
    "1e999",
    "\x1f\x8b",
    '""',
    "[[]]",
    " ",
)


@many
@given(damaged(log_files().map(lambda file: file[0]), *LOG_WORDS))
def test_a_damaged_log_is_replayed_or_refused_in_words(folder, data):
    (folder / "log").write_bytes(data)
    files = [str(folder / name) for name in ("policy.toml", "log")]
    fields = ["--key-field", "key", "--tenant-field", "key", "--json"]
    try:
        result = invoke(["policy", "replay", *files, *fields])
    except TidegateError as refusal:
        assert refusal.code == "VALIDATION_FAILED" and refusal.message.encode()
        return
    assert result.exit_code == 0 and isinstance(json.loads(result.stdout)["callers"], list)
