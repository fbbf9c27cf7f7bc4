"""Measures contenders in turn, so that the machine's drift falls on all of them alike."""

import gc
from contextlib import ExitStack
from statistics import median

RATE, P50, P99 = "per second", "p50 ms", "p99 ms"


class InvalidRun(Exception):
    """A contender did not do the work that was to be measured."""


def alternate(contenders, rounds, seconds):
    """Each contender's figures, round by round: {name: {figure: [value, …]}}.

    A contender is a context manager that starts and warms its subject, and yields a function
    from seconds to {figure: value}. Each round starts one contender further on.
    """
    with ExitStack() as stack:
        measures = {name: stack.enter_context(each) for name, each in contenders.items()}
        names = list(measures)
        results = {name: {} for name in names}
        for number in range(rounds):
            first = number % len(names)
            for name in names[first:] + names[:first]:
                gc.collect()
                for figure, value in measures[name](seconds).items():
                    results[name].setdefault(figure, []).append(value)
        return results


def paired_ratio(ours, theirs):
    """The median of the ratios within a round, which drift disturbs less than one of medians."""
    return median(a / b for a, b in zip(ours, theirs, strict=True))
