"""Log formats, files and the order of their lines."""

import gzip
import json
import os
import pty
import random
import subprocess
from collections import Counter
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.replay.logs import START, combined, record, refused
from tests.support.tidegate_server import TIDEGATE
from tidegate import TidegateError
from tidegate._cli.replay import logs
from tidegate._cli.replay.formats import Fields, LineReader, Unreadable
from tidegate._cli.replay.times import read_time

TWO_A_MINUTE = {"default": {"ip": "2/minute"}}
TIMELINE = [combined(seconds) for seconds in (0, 1, 2, 59, 60, 61, 62)]
START_MS = int(START * 1000)
AT = "[05/Oct/2026:11:00:00 +0200]"
CADDY = {
    "logger": "http.log.access.log0",
    "ts": START + 0.0001,
    "request": {
        "remote_ip": "10.0.0.1",
        "client_ip": "192.0.2.1",
        "method": "GET",
        "uri": "/caf%C3%A9?q=1",
        "headers": {"X-Api-Key": ["k1"], "Authorization": ["Bearer k1"]},
    },
    "status": 200,
}
NGINX_JSON = {
    "time_local": AT[1:-1],
    "request": "GET /café?key=k1 HTTP/1.1",
    "remote_addr": "192.0.2.1",
    "status": " 200",
    "auth.key": " k1 ",
}
SYSLOG = "Oct  5 09:00:00 host nginx[71]: "
TAIL = f'{AT} "GET /caf\\xC3\\xA9?key=k1 HTTP/1.1" 200 -'


def read(line, **fields):
    return LineReader(Fields(**fields), Counter()).read(line, 1)


@pytest.mark.parametrize(
    ("line", "field"),
    [
        (f"192.0.2.1 - k1 {TAIL}", "remote_user"),
        (f"api.example:443 192.0.2.1 - k1 {TAIL}", "$remote_user"),
        *(
            (f"{prefix}192.0.2.1 - k1 {TAIL}", "remote_user")
            for prefix in ("access.log.1:", "web-1  | ", "api.example ", "10.0.0.9 ", SYSLOG)
        ),
        (f"192.0.2.1 - Ada Lovelace {TAIL}", "query.key"),
        (f'192.0.2.1 - - {TAIL} "-" "says \\"k2\\"" "-" "k1"', "extra.2"),
        (f'192.0.2.1 - - {TAIL} "-" "key=k2" rt=0.1 key="k1"', "key"),
        (f'192.0.2.1 - - {TAIL} "-" "k1"', "http_user_agent"),
        (f'192.0.2.1 - k1 {AT} "get http://api.example/caf%C3%A9" 200 0', "user"),
        (json.dumps(CADDY), "request.headers.x-api-key"),
        (json.dumps(CADDY), "request.headers.Authorization"),
        (json.dumps(NGINX_JSON), "auth.key"),
        (json.dumps(NGINX_JSON), "query.key"),
    ],
)
def test_each_format_gives_the_same_request(line, field):
    entry = read(line, key=field)
    found = entry.at_ms, entry.method, entry.path, entry.ip, entry.status, entry.key
    assert found == (START_MS, "GET", "/café", "192.0.2.1", 200, "k1")


@pytest.mark.parametrize("prefix", ["", "access.log:", SYSLOG])
@pytest.mark.parametrize("address", ["2001:db8::1", "::1", "192.0.2.1, 10.0.0.1"])
def test_a_line_may_start_with_any_address_or_with_the_hops(prefix, address):
    entry = read(f"{prefix}{address} - k1 {TAIL}", key="remote_user")
    assert (entry.ip, entry.key) == (address, "k1")


def test_options_name_any_json_field():
    line = json.dumps({"at": START, "http": {"verb": "PUT", "to": "/a"}, "org": 7, "code": 404})
    names = {"time": "at", "method": "http.verb", "path": "http.to", "status": "code"}
    entry = read(line, tenant="org", **names)
    assert (entry.method, entry.path, entry.tenant, entry.status) == ("PUT", "/a", "7", 404)


@pytest.mark.parametrize(
    "written",
    [
        *(START + 0.123, START_MS + 123, (START_MS + 123) * 10**3, (START_MS + 123) * 10**6),
        f"{START:.0f}.123",
        "2026-10-05T09:00:00.123Z",
        "2026-10-05T04:00:00.123456789-05:00",
        "2026-10-05 09:00:00,123",
        "2026/10/05 09:00:00.123",
        "5/OCT/2026:14:30:00.123 +0530",
    ],
)
def test_times(written):
    assert read_time(written) == START_MS + 123


@pytest.mark.parametrize(
    "written", [0, -1, 10**40, 1e308, True, [], "", "01/02/2026", "31/Feb/2026"]
)
def test_what_is_not_a_time(written):
    assert read_time(written) is None


@given(st.sampled_from([TIMELINE[0], json.dumps(CADDY)]), st.integers(0, 300), st.text(max_size=5))
def test_a_damaged_line_is_read_or_called_unreadable(line, place, damage):
    with suppress(Unreadable):
        entry = read((line[:place] + damage + line[place + 1 :]).strip(), key="extra.1")
        assert entry.path.startswith("/") and entry.at_ms > 0


@pytest.mark.parametrize(
    "files",
    [
        [TIMELINE],
        [gzip.compress("".join(TIMELINE).encode())],
        [b"".join(gzip.compress(line.encode()) for line in TIMELINE)],
        [["\ufeff", *(f" {line[:-1]} \r\n\r\n" for line in TIMELINE)]],
        ["".join(TIMELINE).replace("curl", "caf\xe9").strip().encode("latin-1")],
        [TIMELINE[4:], [], TIMELINE[:4]],
        [TIMELINE[::2], TIMELINE[1::2]],
        [TIMELINE[::-1]],
        [[record(seconds) for seconds in (0, 1, 2)] + TIMELINE[3:]],
    ],
    ids=["plain", "gzip", "joined", "windows", "latin-1", "rotated", "hosts", "reversed", "mixed"],
)
def test_however_the_files_are_kept_the_result_is_the_same(replay, files):
    report = replay(TWO_A_MINUTE, *files)
    assert (report["requests"], report["unreadable"], refused(report)) == (7, 0, {"192.0.2.1": 3})
    assert (report["from"], report["to"]) == ("2026-10-05T09:00:00Z", "2026-10-05T09:01:02Z")


def test_lines_that_are_out_of_order_are_sorted_or_disclosed(replay, monkeypatch):
    monkeypatch.setattr(logs, "SORTED_LINES", 20)
    monkeypatch.setattr(logs, "_SORTED_IN_EACH_FILE", 5)
    chance = random.Random(1)
    order = sorted(range(300), key=lambda second: second + chance.uniform(0, 15))
    report = replay(TWO_A_MINUTE, map(combined, order))
    assert (report["allowed"], report["late"]) == (10, 0)

    strays = [*range(100), 10**7, *range(100, 200), 150, 3, *range(200, 300)]
    report = replay(TWO_A_MINUTE, map(combined, strays))
    assert (report["allowed"], report["late"], report["too_late"]) == (11, 1, 1)
    assert "left out 1 line" in report["warnings"][0]


def test_unreadable_lines_are_counted_and_the_first_is_shown_without_its_key(replay):
    secret = "tg_live_" + "x" * 40
    bad = [f"\x1b[2Jkey={secret}\n", "x" * 3_000_000 + "\n", '{"a":' * 5_000 + "\n", "{}\n"]
    bad += [record(0, time="soon"), json.dumps(CADDY | {"logger": "http.log.error"}) + "\n"]
    lines = [*TIMELINE[:2], "\n", *bad, *TIMELINE[2:]]
    report = replay(TWO_A_MINUTE, lines)
    assert (report["lines"], report["unreadable"], report["refused"]) == (13, 6, 3)
    assert report["first_unreadable"]["line"] == 4 and secret not in str(report)
    table = replay(TWO_A_MINUTE, lines, as_json=False)
    assert "Unreadable: 6 lines. Line 4 of" in table and "\x1b" not in table


@pytest.mark.parametrize(
    ("log", "options", "message"),
    [
        (["time,path\n"], "", "no line can be read. Line 1 of .* is neither in the combined"),
        (['{"method": "GET", "path": "/"}'], "", "has no time; name it with --time-field"),
        (
            gzip.compress("".join(TIMELINE).encode(), mtime=0)[:-20],
            "",
            "can't read .*0.log: Compressed",
        ),
        (["\n"], "", "log: is empty"),
        ([record(0, method="GET.")], "", "has no method and path"),
        (TIMELINE, "missing.log", "can't read missing.log: No such file"),
        (TIMELINE, "--assume-plan gold", "--assume-plan: 'gold' is not a plan"),
        (TIMELINE, "--trusted-proxies lb", "--trusted-proxies: 'lb'"),
    ],
)
def test_what_cannot_be_replayed_names_its_cause(replay, log, options, message):
    with pytest.raises(TidegateError, match=message):
        replay(TWO_A_MINUTE, log, options=options)


def test_a_file_that_is_named_twice_is_read_once(replay):
    assert replay(TWO_A_MINUTE, TIMELINE, options=f"{replay.folder}/./0.log")["requests"] == 7


def test_a_gzipped_pipe_is_read_with_progress_on_a_terminal(replay):
    command = [TIDEGATE, "policy", "replay", replay.file("policy.json", TWO_A_MINUTE), "--json"]
    screen, terminal = pty.openpty()
    try:
        done = subprocess.run(
            command,
            input=gzip.compress("".join(TIMELINE).encode()),
            stdout=subprocess.PIPE,
            stderr=terminal,
            env=os.environ | {"TERM": "xterm"},
        )
        assert json.loads(done.stdout)["refused"] == 3
        assert b"Replaying" in os.read(screen, 65_536)
    finally:
        os.close(screen), os.close(terminal)
