"""The guards under callers and machines that are not well behaved."""

import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.guards.patterns import EVERYDAY
from tests.guards.refusals import refusal
from tests.guards.scanners import CLEAN_PDF
from tests.support.processes import wait_until
from tidegate.guards import _deadline, check_docx, check_pattern, check_pdf, match_values
from tidegate.guards._bounds import PATTERN_MEMORY_BYTES
from tidegate.guards._children.pool import Pool
from tidegate.guards._patterns import guard

pytestmark = pytest.mark.usefixtures("patient")


@pytest.fixture
def children(monkeypatch):
    """Gives the test a pool of its own, and returns a function that lists its processes."""
    pool = Pool("tidegate.guards._patterns.jobs", PATTERN_MEMORY_BYTES)
    monkeypatch.setattr(guard, "_pool", pool)
    yield lambda: [child.process for child in list(pool._children)]
    pool._end_idle()


def run_script(tmp_path, source):
    """Runs it with no `__main__` guard, and returns what it printed."""
    script = tmp_path / "script.py"
    script.write_text(f"import os, signal\nfrom tidegate.guards import *\n{source}")
    command = [sys.executable, "-X", "dev", script]
    done = subprocess.run(command, capture_output=True, text=True, timeout=90)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()


def test_a_script_may_fork_after_and_between_calls(tmp_path):
    source = """
print("start", check_pattern("a+")["ok"], flush=True)
forked = os.fork()
value, outcome = ("a", "passed") if forked else ("b", "failed")
assert all(match_values([("a", value)])[outcome] for _ in range(200))
if forked:
    print(os.waitpid(forked, 0)[1], match_values([("a", "a")])["passed"])
"""
    assert run_script(tmp_path, source) == ["start", "True", "0", "[0]"]


def test_the_callers_signal_settings_do_not_disarm_the_kill(tmp_path):
    source = """
signal.signal(signal.SIGCHLD, signal.SIG_IGN)
signal.signal(signal.SIGPROF, signal.SIG_IGN)
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPROF])
print(match_values([("(?:a{800}){800}", "b")])["notChecked"])
"""
    assert run_script(tmp_path, source) == ["[0]"]


def test_a_child_ends_when_its_caller_vanishes(tmp_path):
    source = """
from tidegate.guards._patterns.guard import _pool
match_values([("a", "a")])
print(*(child.process.pid for child in _pool._children), flush=True)
os._exit(0)
"""
    (pid,) = run_script(tmp_path, source)

    def has_ended():
        try:
            return Path(f"/proc/{pid}/stat").read_text().split()[2] == "Z"
        except OSError:
            return True

    wait_until(has_ended)


def test_a_child_is_reused_and_replaced_when_it_dies(children):
    check_pattern("a")
    (first,) = children()
    refusal(check_pattern, "(a|a)*")
    assert children() == [first]
    first.kill()
    assert check_pattern("b") == {"ok": True}
    assert len(children()) == 1
    assert children() != [first]


def test_a_child_killed_during_a_job_does_not_condemn_the_pattern(children):
    check_pattern("a")
    (child,) = children()
    child.send_signal(signal.SIGSTOP)
    with ThreadPoolExecutor() as threads:
        result = threads.submit(check_pattern, "b")
        wait_until(lambda: not guard._pool._idle)
        child.kill()
        assert result.result() == {"ok": True}


def test_a_stalled_child_means_busy_and_is_not_remembered(children, clock, monkeypatch):
    check_pattern("a")
    (child,) = children()
    child.send_signal(signal.SIGSTOP)
    with monkeypatch.context() as patch:
        patch.setattr(guard, "TRIAL_SECONDS", 0.3)
        # Only the wait for the child can run out, however late it begins.
        patch.setattr(_deadline, "time", SimpleNamespace(monotonic=clock.seconds))
        error = refusal(check_pattern, "b")
    assert (error.status, error.code) == (503, "GUARDS_BUSY")
    assert child.returncode == -signal.SIGKILL
    assert check_pattern("b") == {"ok": True}


def test_time_that_a_child_spends_off_the_cpu_is_not_counted(children, monkeypatch):
    """Stopping it for longer than any one limit is what an overloaded scheduler does."""
    monkeypatch.setattr(guard, "TRIAL_SECONDS", 60)
    monkeypatch.setattr(guard, "MATCH_SECONDS", 60)
    check_pattern("a")
    (child,) = children()
    email = (r"^[^@\s]+@[^@\s]+\.[^@\s]+$", "a@" + "." * 400 + " ")
    with ThreadPoolExecutor() as threads:
        result = threads.submit(lambda: (check_pattern(email[0]), match_values([email] * 20)))
        while not result.done():
            child.send_signal(signal.SIGSTOP)
            time.sleep(0.03)
            child.send_signal(signal.SIGCONT)
            time.sleep(0.002)
    assert result.result() == (
        {"ok": True},
        {"passed": [], "failed": [*range(20)], "notChecked": []},
    )


def test_many_threads_share_a_few_children_and_get_their_own_answers(children):
    def work(number):
        check_pattern(EVERYDAY[number][0])
        return match_values([("a", "b")] * number + [EVERYDAY[number]])["passed"]

    with ThreadPoolExecutor(24) as threads:
        assert list(threads.map(work, range(24))) == [[number] for number in range(24)]
    assert 1 <= len(children()) <= 4


def test_a_child_that_cannot_start_is_a_coded_error(children, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "executable", os.fspath(tmp_path / "absent"))
    assert refusal(check_pattern, "a").code == "GUARDS_BUSY"
    monkeypatch.setattr(sys, "executable", "false")
    assert refusal(check_pattern, "a").code == "INTERNAL"


def test_the_33rd_call_at_once_is_refused():
    reading, released = threading.Semaphore(0), threading.Event()

    class Stalled:
        def read(self, size):
            reading.release()
            released.wait()
            return b""

    with ThreadPoolExecutor(32) as threads:
        try:
            held = [threads.submit(refusal, check_pdf, Stalled()) for _ in range(32)]
            assert all(reading.acquire(timeout=30) for _ in held)
            calls = [(check_pdf, b""), (check_docx, b""), (check_pattern, "a"), (match_values, [])]
            for error in (refusal(*call) for call in calls):
                assert (error.code, error.headers) == ("GUARDS_BUSY", {"Retry-After": "1"})
        finally:
            released.set()
    assert {each.result().code for each in held} == {"PO_DOCUMENT_NOT_PDF"}
    assert check_pdf(CLEAN_PDF) == {"scanned": False}
