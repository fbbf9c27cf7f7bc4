"""Creates the parts of the feature, and passes each what it depends on."""

from tidegate._counters.store import Runner
from tidegate._server.features.changes.service import Changes
from tidegate._server.features.events.ledger import Ledger
from tidegate._server.features.quotas.bookkeeper import Bookkeeper
from tidegate._server.features.quotas.credits import Credits
from tidegate._server.features.quotas.statements import Statements
from tidegate._server.features.quotas.status import Statuses
from tidegate._server.features.quotas.upkeep import Upkeep


class QuotaComponents:
    def __init__(self, changes: Changes, ledger: Ledger, store: Runner) -> None:
        database, clock = changes.database, changes.clock
        self.bookkeeper = bookkeeper = Bookkeeper(database, store, ledger, clock)
        self.upkeep = Upkeep(database, bookkeeper, clock)
        self.credits = Credits(changes)
        self.statuses = Statuses(database, store, bookkeeper, clock)
        self.statements = Statements(database, bookkeeper, clock)
