import asyncio
import enum
import gc
import pickle
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.checks import KEY, left
from tests.support.processes import eventually
from tests.support.redis_server import Redis, Tls
from tidegate import AsyncGate, Gate, Limit, TidegateError


@pytest.fixture(params=["memory", "redis"])
def url(request):
    return "memory://" if request.param == "memory" else request.getfixturevalue("redis").url


async def test_both_gates_give_the_same_verdicts(url):
    limits = ["3/hour", Limit.parse("50/hour", scope="tenant", name="search")]
    who = {"key": "u1", "tenant": "acme", "cost": 2}
    with Gate(url, namespace="one", timeout=10) as gate:
        blocking = [gate.check(limits, **who) for _ in range(2)]
    async with AsyncGate(url, namespace="two", timeout=10) as gate:
        awaited = [await gate.check(limits, **who) for _ in range(2)]
    for first, second in (blocking, awaited):
        assert first and first.metered and first.denied_by is None
        assert abs(first.now_ms - time.time() * 1000) < 60_000
        assert not second and (second.denied_by, left(second)) == ("key-3.1h", [1, 48])
        assert "denied_by='key-3.1h'" in repr(second)
    assert gate.health().metering == "metered"


def test_unnamed_rates_of_different_sizes_count_apart():
    gate = Gate()
    assert left(gate.check("5/minute; 100/minute", key="u")) == [4, 99]
    assert left(gate.check(("100 per 60s",), key="u")) == [98]


def test_subjects_are_any_strings(url):
    class Team(str, enum.Enum):  # noqa: UP042
        RED = "red"

    with Gate(url, timeout=10) as gate:
        different = ["", "Ann", "ann", "x" * 10_000, "x" * 10_001, "X" * 36, "x" * 36, KEY, "red"]
        assert all(gate.check("1/hour", key=key) for key in different)
        assert not any(gate.check("1/hour", key=key) for key in [*different, KEY.upper(), Team.RED])


@pytest.mark.parametrize(
    ("limits", "options", "place"),
    [
        ("1/s", {"key": None}, "key"),
        (Limit.parse("1/s", scope="tenant"), {}, "tenant"),
        ("1/s", {"key": 7}, "key"),
        ("1/s", {"tenant": b"t"}, "tenant"),
        *(("1/s", {"cost": cost}, "cost") for cost in (-1, 1001, True, 1.0, "1")),
        ([], {}, "limits"),
        ([f"{n}/s" for n in range(1, 10)], {}, "limits"),
        (["1/s", "1 per second"], {}, "limits"),
        (["1/s", "2/minuet"], {}, "limits.1"),
        ([5], {}, "limits.0"),
        ([{"limit": 5}], {}, "limits"),
        (None, {}, "limits"),
    ],
)
def test_bad_arguments_name_their_place(limits, options, place):
    gate = Gate()
    gate.check("1/s", key="warm")
    with pytest.raises(TidegateError) as caught:
        gate.check(limits, **{"key": "u"} | options)
    assert list(caught.value.details["fieldErrors"]) == [place]
    assert pickle.loads(pickle.dumps(caught.value)).details == caught.value.details


@pytest.mark.parametrize(
    "options",
    [
        {"url": "127.0.0.1:6379"},
        {"url": "memcached://:hunter2@127.0.0.1"},
        {"url": "redis://:hunter2@127.0.0.1:port"},
        {"url": "redis://:hunter2@127.0.0.1/cache"},
        {"url": "redis://:hunter2@127.0.0.1?retry_on_timeout=true"},
        {"url": "rediss://:hunter2@127.0.0.1?ssl_cert_reqs=maybe"},
        {"url": "redis://:hunter2/x@127.0.0.1"},
        {"url": "redis://127.0.0.1:1,127.0.0.1:2"},
        {"url": "redis+sentinel://:hunter2@127.0.0.1"},
        {"url": "redis+cluster://:hunter2@127.0.0.1/3"},
        {"url": "redis+ring://127.0.0.1"},
        {"url": None},
        {"on_failure": "retry"},
        {"timeout": 0},
        {"namespace": 1},
    ],
)
def test_bad_options_are_refused_at_once(options):
    with pytest.raises(TidegateError) as caught:
        Gate(**options)
    assert list(caught.value.details["fieldErrors"]) == list(options)
    assert "hunter2" not in str(caught.value)


def test_threads_admit_exactly_the_limit(url):
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with Gate(url, timeout=10) as gate, ThreadPoolExecutor(16) as pool:
            verdicts = list(pool.map(lambda _: gate.check("1500/hour", key="u"), range(3_000)))
    finally:
        sys.setswitchinterval(before)
    assert sorted(left(verdict)[0] for verdict in verdicts if verdict) == list(range(1_500))


def test_one_async_gate_serves_many_event_loops(url):
    gate = AsyncGate(url, timeout=10)

    async def burst():
        return await asyncio.gather(*(gate.check("300/hour", key="u") for _ in range(20)))

    with ThreadPoolExecutor(4) as pool:
        bursts = list(pool.map(lambda _: asyncio.run(burst()), range(20)))
    assert sum(verdict.allowed for verdicts in bursts for verdict in verdicts) == 300
    assert gate.health().uncounted_calls == 0


async def test_a_closed_gate_connects_again(redis):
    blocking, awaited = Gate(redis.url, timeout=10), AsyncGate(redis.url, timeout=10)
    for expected in (7, 5):
        with blocking:
            blocking.check("9/hour", key="u")
        async with awaited:
            assert left(await awaited.check("9/hour", key="u")) == [expected]


async def test_rediss_verifies_the_server(tmp_path):
    tls = Tls(tmp_path)
    with Redis(tmp_path, "--requirepass", "pw", tls=tls) as redis:
        for query, metered in ((f"?ssl_ca_certs={tls.ca}", True), ("", False)):
            url = f"rediss://:pw@127.0.0.1:{redis.port}{query}"
            with Gate(url, timeout=10) as gate:
                assert [gate.check("9/s", key="u").metered for _ in range(2)] == [metered] * 2
            async with AsyncGate(url, timeout=10) as gate:
                assert [(await gate.check("9/s", key="u")).metered for _ in "12"] == [metered] * 2


def run_python(source, *arguments):
    command = [sys.executable, "-c", source, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    return done


async def test_a_dropped_gate_lets_go_of_its_connection(redis):
    for _ in range(20):
        await AsyncGate(redis.url, timeout=10).check("9/s", key="u")
    gc.collect()
    await eventually(lambda: len(redis.call("CLIENT LIST")) == 1)


CARELESS = """
import asyncio, gc, sys, tidegate
gate = tidegate.AsyncGate(sys.argv[1], timeout=10)
for _ in range(3):
    loop = asyncio.new_event_loop()
    assert loop.run_until_complete(gate.check("9/s", key="u")).metered
    loop.close()
    gc.collect()
"""


def test_a_loop_that_is_closed_without_cancelling_leaves_no_noise(redis):
    assert run_python(CARELESS, redis.url).stderr == ""


FORKING = """
import asyncio, gc, os, sys, tidegate
url = sys.argv[1]
gate, async_gate = tidegate.Gate(url, timeout=10), tidegate.AsyncGate(url, timeout=10)

async def spend(count):
    verdicts = await asyncio.gather(*(async_gate.check("200/hour", key="u") for _ in range(count)))
    verdicts += [gate.check("200/hour", key="u") for _ in range(count)]
    assert all(verdict.metered for verdict in verdicts)
    return sum(map(bool, verdicts))

with asyncio.Runner() as parent:
    passed = parent.run(spend(1))
    for _ in range(4):
        if os.fork() == 0:
            gc.collect()
            os._exit(asyncio.run(spend(40)))
    passed += parent.run(spend(40))
    passed += sum(os.waitstatus_to_exitcode(os.wait()[1]) for _ in range(4))
    print(passed + parent.run(spend(1)))
"""


def test_forked_processes_admit_exactly_the_limit(redis):
    done = run_python(FORKING, redis.url)
    assert (done.stdout, done.stderr) == ("200\n", "")


def test_a_fork_is_noticed_where_the_kernel_wipes_no_page(redis):
    start = "from tidegate._counters import forks; forks._IS_WIPED = forks.same_process[0] = 0"
    done = run_python(start + FORKING, redis.url)
    assert (done.stdout, done.stderr) == ("200\n", "")


def test_a_memory_gate_warns_once_in_each_forked_worker():
    assert run_python(FORKING, "memory://").stderr.count("several worker") == 4 * 2


@pytest.mark.parametrize(
    ("arguments", "warnings"),
    [(["--workers", "3"], 1), (["-w4"], 1), (["--workers=1"], 0), ([], 0)],
)
def test_a_memory_gate_warns_under_a_server_with_workers(arguments, warnings):
    source = "import tidegate; g = tidegate.Gate(); [g.check('1/s', key='u') for _ in 'ab']"
    assert run_python(source, "app:app", *arguments).stderr.count("Redis URL") == warnings


WITHOUT_EXTRAS = """
import sys
for name in "redis hiredis fastapi pydantic sqlalchemy typer uvicorn starlette".split():
    sys.modules[name] = None
import tidegate, tidegate._cli
assert tidegate.Gate().check("1/s", key="u")
for use in (lambda: tidegate.Gate("redis://127.0.0.1"), tidegate._cli.main):
    try:
        use()
    except (tidegate.TidegateError, SystemExit) as error:
        print(error)
"""


def test_a_missing_extra_is_named():
    for_redis, for_cli = run_python(WITHOUT_EXTRAS).stdout.splitlines()
    assert "tidegate[redis]" in for_redis
    assert "tidegate[server]" in for_cli


def test_a_command_that_imports_late_names_the_missing_extra(tmp_path):
    (tmp_path / "policy.toml").write_text("[default]")
    source = WITHOUT_EXTRAS.replace(" pydantic", "").replace(" typer", "")
    printed = run_python(source, "policy", "docs", str(tmp_path / "policy.toml")).stdout
    assert "tidegate[server]" in printed
