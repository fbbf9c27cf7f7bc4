"""What a benchmark declares: rows of contenders, and the targets that their figures must meet."""

from collections.abc import Callable
from dataclasses import dataclass

from benchmarks.harness.rounds import RATE


@dataclass(frozen=True)
class Target:
    """A contender's figure: divided by that of `against` if given, or else as it stands."""

    contender: str
    against: str | None = None
    figure: str = RATE
    floor: float | None = None
    goal: float | None = None
    lower_is_better: bool = False

    def samples(self, results):
        """Return the value in each round. Drift disturbs a ratio less if it is within a round."""
        ours = results[self.contender][self.figure]
        if self.against is None:
            return ours
        return [a / b for a, b in zip(ours, results[self.against][self.figure], strict=True)]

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
