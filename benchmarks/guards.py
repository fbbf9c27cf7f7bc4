"""The guards: text beside python-docx, the cost of a refusal, and patterns."""

import io
import random
import re
import string
import time
import tracemalloc
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from statistics import median

import docx as python_docx

from benchmarks.harness.command import run
from benchmarks.harness.machine import package_versions
from benchmarks.harness.rounds import InvalidRun
from benchmarks.harness.rows import Row, Target
from tests.guards import documents
from tests.guards.patterns import BLOW_UPS, EVERYDAY
from tidegate import TidegateError
from tidegate._core.bounds import MB
from tidegate.guards import check_docx, check_pattern, match_values
from tidegate.guards._bounds import MAX_DOCX_TEXT_BYTES, TRIAL_SECONDS
from tidegate.guards._docx import guard as docx_guard
from tidegate.guards._patterns import guard as pattern_guard

MS, MS_PER_MB, PEAK, SLOWEST, UNCHECKED = "ms", "ms a MB", "peak MB", "slowest ms", "not checked"
SIZES = {"2 MB": 2 * MB, "20 MB": MAX_DOCX_TEXT_BYTES}
LARGEST = "largest accepted"


@cache
def prose(size, runs=4, words=12):
    """A document whose XML is just under `size` bytes, with every other run in bold."""
    rng = random.Random(size)
    known = ["".join(rng.choices(string.ascii_lowercase, k=rng.randint(2, 9))) for _ in range(5000)]
    paragraphs, room = [], size - len(documents.document(""))
    while True:
        texts = (" ".join(rng.choices(known, k=words)) for _ in range(runs))
        content = "".join(documents.run(text, "<w:b/>" * (n % 2)) for n, text in enumerate(texts))
        room -= len(paragraph := f"<w:p>{content}</w:p>")
        if room < 0:
            return documents.docx("".join(paragraphs))
        paragraphs.append(paragraph)


def our_text(data):
    return check_docx(data)["text"]


def their_text(data):
    return "\n".join(each.text for each in python_docx.Document(io.BytesIO(data)).paragraphs)


def once_ms(work):
    started = time.perf_counter()
    work()
    return (time.perf_counter() - started) * 1000


def median_ms(work, seconds):
    ends_at = time.monotonic() + seconds
    times = [once_ms(work)]
    while time.monotonic() < ends_at:
        times.append(once_ms(work))
    return median(times)


@contextmanager
def reading(read, data, size):
    if read(data) != our_text(data):
        raise InvalidRun("the readers disagree on the text")

    def measure(seconds):
        ms = median_ms(partial(read, data), seconds)
        return {MS: ms, MS_PER_MB: ms / (size / MB)}

    yield measure


def readers(**shape):
    return {
        f"{name}, {label}": reading(read, prose(size, **shape), size)
        for label, size in SIZES.items()
        for name, read in (("Tidegate", our_text), ("python-docx", their_text))
    }


def code_of(guard, argument):
    try:
        guard(argument)
    except TidegateError as error:
        return error.code
    return None


@contextmanager
def judging(data, code="DOCUMENT_UNCOMPRESSED_TOO_LARGE"):
    """Peak memory is that of a new child, plus what the caller allocates."""
    docx_guard._pool._end_idle()
    tracemalloc.start()
    answer = code_of(check_docx, data)
    _, allocated = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    if answer != code:
        raise InvalidRun(f"the answer was {answer}, not {code}")
    (child,) = docx_guard._pool._children
    status = Path(f"/proc/{child.process.pid}/status").read_text()
    peak = (int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024 + allocated) / MB
    yield lambda seconds: {MS: median_ms(partial(code_of, check_docx, data), seconds), PEAK: peak}


HOSTILE = {
    "1 GB of text": documents.bomb,
    "1 GB picture": partial(documents.bomb, "word/media/a.png"),
    "100,000 entries": partial(documents.with_entries, 100_000),
}


def refusals():
    hostile = {name: judging(build()) for name, build in HOSTILE.items()}
    return {LARGEST: judging(prose(MAX_DOCX_TEXT_BYTES), code=None)} | hostile


@contextmanager
def matching(pairs):
    """From a new child each time, so that no pattern is compiled yet."""

    def measure(_seconds):
        pattern_guard._pool._end_idle()
        results = []
        cold, warm = (once_ms(lambda: results.append(match_values(pairs))) for _ in range(2))
        if any(result["failed"] for result in results):
            raise InvalidRun("a value that matches was failed")
        unchecked = max(len(result["notChecked"]) for result in results)
        return {"first ms": cold, "next ms": warm, UNCHECKED: unchecked}

    yield measure


ORDINARY = f"{len(EVERYDAY)} everyday patterns"
VALUES = {
    ORDINARY: [EVERYDAY[n % len(EVERYDAY)] for n in range(1_000)],
    # Compiling is on the clock, and this shows where it runs out.
    "1,000 new patterns": [(rf"^PO{n}-\d{{4}}$", f"PO{n}-2026") for n in range(1_000)],
}


@contextmanager
def trials(patterns, code):
    def trial(pattern):
        if (answer := code_of(check_pattern, pattern)) != code:
            raise InvalidRun(f"{pattern} was answered {answer}")

    def measure(_seconds):
        pattern_guard._trial.cache_clear()
        times = [once_ms(partial(trial, pattern)) for pattern in patterns]
        return {MS: median(times), SLOWEST: max(times)}

    yield measure


def at_most(floor, contender, against=None, figure=MS):
    return Target(contender, against, figure, floor=floor, lower_is_better=True)


_TEXT_TARGETS = [
    *(at_most(1, f"Tidegate, {size}", f"python-docx, {size}") for size in SIZES),
    # Linear, with room for the larger document falling out of the CPU's caches.
    at_most(1.25, "Tidegate, 20 MB", "Tidegate, 2 MB", MS_PER_MB),
]

ROWS = [
    Row("text", "paragraphs of four runs of 12 words", readers, _TEXT_TARGETS),
    Row(
        "plain-text",
        "paragraphs of one run of 150 words",
        partial(readers, runs=1, words=150),
        _TEXT_TARGETS,
    ),
    Row(
        "refusals",
        "hostile archives beside the largest accepted document",
        refusals,
        [at_most(1, name, LARGEST, figure) for name in HOSTILE for figure in (MS, PEAK)],
    ),
    Row(
        "values",
        "1,000 ordinary values in one call",
        lambda: {name: matching(pairs) for name, pairs in VALUES.items()},
        [at_most(0, ORDINARY, figure=UNCHECKED)],
    ),
    Row(
        "trials",
        "a pattern's first trial",
        lambda: {
            "everyday": trials([pattern for pattern, _ in EVERYDAY], None),
            "blow-ups": trials(BLOW_UPS, "PATTERN_REFUSED"),
        },
        [at_most(TRIAL_SECONDS * 1000, "blow-ups", figure=SLOWEST)],
    ),
]

if __name__ == "__main__":
    run(__doc__, ROWS, package_versions("tidegate", "python-docx", "lxml", "regex"))
