"""The registry of counting algorithms.

An algorithm is a module in this package, and a Lua file of the same name in `_counters/redis/lua/`.
The two must agree on every result, so change them together.
"""

from typing import Literal, get_args

from tidegate._core.algorithms import bucket, calendar, concurrent, fixed, sliding
from tidegate._core.algorithms.interface import Algorithm

AlgorithmName = Literal["sliding", "fixed", "bucket", "concurrent", "calendar"]

ALGORITHM_NAMES: tuple[AlgorithmName, ...] = get_args(AlgorithmName)


def algorithm_named(name: AlgorithmName) -> Algorithm:
    """Returns the algorithm's module. mypy fails if a name has no case here."""
    match name:
        case "sliding":
            return sliding
        case "fixed":
            return fixed
        case "bucket":
            return bucket
        case "concurrent":
            return concurrent
        case "calendar":
            return calendar
