"""Tidegate's pytest plugin.

pytest imports it into every suite where Tidegate is installed. It therefore stands outside the
package, and imports none of it until a test asks for the fixture.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from tidegate.testing import Clock


@pytest.fixture
def tidegate_clock() -> Iterator["Clock"]:
    """Gives this test fresh Tidegate counters in memory, and a clock with `advance(seconds)`."""
    from tidegate.testing import isolated

    with isolated() as clock:
        yield clock
