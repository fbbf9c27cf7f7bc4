"""The command line of every benchmark."""

import argparse
import math
import signal
import sys
from statistics import median

from benchmarks.harness.machine import describe_machine
from benchmarks.harness.rounds import InvalidRun, alternate, joined
from benchmarks.harness.tables import print_figures, print_targets


def run(description, rows, versions, *, fractional_seconds=False):
    """Run the rows that the command line picks. The exit status is 1 if a floor is missed."""
    options = _read_options(description, rows, fractional_seconds)
    # Servers run in process groups of their own, so only unwinding stops them.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    print(f"Machine: {describe_machine()}")
    print(f"Versions: {', '.join(versions)}")
    again = f", after each of {options.starts} starts" if options.starts > 1 else ""
    print(f"Medians of {options.rounds} alternating rounds of {options.seconds:g} s{again}")
    outcomes = []
    for row in rows:
        if options.rows and row.name not in options.rows:
            continue
        print(f"\n{row.name}: {row.title}", flush=True)
        try:
            starts, rounds = (options.starts, options.rounds) if row.timed else (1, 1)
            runs = [alternate(row.contenders(), rounds, options.seconds) for _ in range(starts)]
        except InvalidRun as problem:
            sys.exit(f"{row.name} is invalid: {problem}")
        print_figures(joined(runs))
        outcomes += [(row.name, target, _samples(target, runs)) for target in row.targets]
    print_targets(outcomes)
    sys.exit(any(target.misses_floor(median(samples)) for _, target, samples in outcomes))


def _samples(target, runs):
    """The rounds of one start share its luck, so each of several starts is a single sample."""
    by_start = [target.samples(results) for results in runs]
    return by_start[0] if len(by_start) == 1 else [*map(median, by_start)]


def _read_options(description, rows, fractional_seconds):
    parser = argparse.ArgumentParser(
        description=description,
        epilog="rows:\n" + "\n".join(f"  {row.name:16}{row.title}" for row in rows),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("rows", nargs="*", metavar="ROW", help="rows to run (default: all)")
    parser.add_argument("--rounds", type=positive_integer, default=5, help="default: 5")
    parser.add_argument(
        "--starts",
        type=positive_integer,
        default=1,
        help="how often to start the contenders anew and run the rounds, since one program runs a "
        "few percent faster or slower from one start to the next (default: 1)",
    )
    fractions = "; it may be a fraction, which HTTP load rounds up"
    parser.add_argument(
        "--seconds",
        type=positive_number if fractional_seconds else positive_integer,
        default=3,
        help=f"for each turn in a round (default: 3){fractions if fractional_seconds else ''}",
    )
    options = parser.parse_intermixed_args()
    names = [row.name for row in rows]
    if unknown := set(options.rows) - set(names):
        parser.error(f"no row is named {min(unknown)}; choose from {', '.join(names)}")
    return options


def positive_number(text):
    if not 0 < (number := float(text)) < math.inf:
        raise ValueError(text)
    return number


def positive_integer(text):
    if (number := int(text)) < 1:
        raise ValueError(text)
    return number
