"""Contenders that call a library's check over many keys, from one thread or from many tasks."""

import asyncio
from contextlib import contextmanager
from itertools import cycle

import uvloop

from benchmarks.harness.calls import await_each, await_for, call_each, call_for
from benchmarks.workload import subjects


@contextmanager
def one_thread(open_check, keys, url):
    pairs = subjects(keys)
    endless = cycle(pairs)
    with open_check(url) as check:
        call_each(check, pairs)
        yield lambda seconds: call_for(seconds, check, endless)


@contextmanager
def many_tasks(open_check, keys, url):
    pairs = subjects(keys)
    endless = cycle(pairs)
    with (
        asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner,
        open_check(url, runner) as check,
    ):
        runner.run(await_each(check, pairs))
        yield lambda seconds: runner.run(await_for(seconds, check, endless))
