"""What a benchmark declares: rows of contenders, and the targets that their figures must meet."""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import median

from benchmarks.harness.rounds import RATE, paired_ratio


@dataclass(frozen=True)
class Target:
    """A contender's figure: divided by that of `against` if given, or else as it stands."""

    contender: str
    against: str | None = None
    figure: str = RATE
    floor: float | None = None
    goal: float | None = None
    lower_is_better: bool = False

    def value(self, results):
        ours = results[self.contender][self.figure]
        if self.against is None:
            return median(ours)
        return paired_ratio(ours, results[self.against][self.figure])

    def reaches(self, bound, value):
        return value <= bound if self.lower_is_better else value >= bound

    def misses_floor(self, value):
        return self.floor is not None and not self.reaches(self.floor, value)


@dataclass(frozen=True)
class Row:
    """One comparison. `contenders()` returns what `rounds.alternate` takes.

    A row that is not `timed` gives the same figures every time, so it runs one round.
    """

    name: str
    title: str
    contenders: Callable[[], dict]
    targets: list[Target]
    timed: bool = True
