"""Measures contenders in turn, so that the machine's drift falls on all of them alike."""

import gc
from contextlib import ExitStack
from math import comb

RATE, P50, P99 = "per second", "p50 ms", "p99 ms"


class InvalidRun(Exception):
    """A contender did not do the work that was to be measured."""


def alternate(contenders, rounds, seconds):
    """Each contender's figures, round by round: {name: {figure: [value, …]}}.

    A contender is a context manager that starts and warms its subject, and yields a function
    from seconds to {figure: value}. Each round starts one contender further on, and after a full
    circle the order is reversed, so that none always runs in the wake of the same neighbour.
    """
    with ExitStack() as stack:
        measures = {name: stack.enter_context(each) for name, each in contenders.items()}
        names = list(measures)
        results = {name: {} for name in names}
        for number in range(rounds):
            circle, first = divmod(number, len(names))
            order = names[first:] + names[:first]
            for name in reversed(order) if circle % 2 else order:
                gc.collect()
                for figure, value in measures[name](seconds).items():
                    results[name].setdefault(figure, []).append(value)
        return results


def joined(runs):
    """Return the results of several calls of `alternate` as those of one."""
    results = {}
    for run in runs:
        for name, figures in run.items():
            for figure, values in figures.items():
                results.setdefault(name, {}).setdefault(figure, []).extend(values)
    return results


def median_interval(samples):
    """Return a 95% confidence interval for the median, or None for fewer than six samples.

    It is the sign test's interval, which assumes nothing about the shape of the noise.
    """
    ordered, count = sorted(samples), len(samples)
    interval, outcomes = None, 0
    for rank in range(count // 2):
        outcomes += comb(count, rank)
        if outcomes / 2**count > 0.025:
            break
        interval = ordered[rank], ordered[-1 - rank]
    return interval
