from tidegate._counters.clock import Timekeeper

YEAR_2100_MS = 4_102_444_800_000


class Clock:
    """Time that moves only when told. It starts far ahead, so Redis expires nothing by itself."""

    def __init__(self):
        self.ms = YEAR_2100_MS

    def __call__(self):
        return self.ms

    def seconds(self):
        return (self.ms - YEAR_2100_MS) / 1000

    def advance(self, ms):
        self.ms += ms

    @property
    def time(self):
        """This clock in every role."""
        return Timekeeper(self, self.seconds, self)
