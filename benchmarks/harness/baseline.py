"""Release 0.1 as a contender: its name, and the floor that it sets for the current code."""

from benchmarks.harness.rounds import RATE
from benchmarks.harness.rows import Target
from tests.support import released

RELEASED = "Tidegate 0.1"
RELEASED_VERSION = f"{RELEASED} at {released.COMMIT[:7]}"

_SHARE_OF_ITS_SPEED = 0.95


def keeps_its_speed(contender, figure=RATE):
    """Return the target against the release in the same rounds. Any figure but a rate is a time."""
    if figure == RATE:
        return Target(contender, RELEASED, floor=_SHARE_OF_ITS_SPEED)
    return Target(contender, RELEASED, figure, floor=1 / _SHARE_OF_ITS_SPEED, lower_is_better=True)
