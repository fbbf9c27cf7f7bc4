"""Moving events from the outbox to the server.

Relays take no lock. Each sends the oldest rows one at a time, and deletes a row only after the
server has acknowledged it. So whichever relay brings an event first, those before it are there
already, and the server drops the other's repeat by its id.
"""

import logging
import time

from tidegate._cli.outbox.publisher import Publisher, ServerUnavailable
from tidegate._cli.outbox.store import OutboxStore
from tidegate._core.errors import TidegateError

BATCH_SIZE = 100
POLL_SECONDS = 0.2
LONGEST_RETRY_SECONDS = 10.0

logger = logging.getLogger("tidegate")


class Relay:
    def __init__(self, store: OutboxStore, publisher: Publisher) -> None:
        self._store = store
        self._publisher = publisher
        self.stopping = False  # A plain flag, so that a signal handler may set it.
        self.forwarded = 0
        self.refused = 0

    def run_once(self) -> None:
        """Forward what is there now. It ends even if events come faster than they go."""
        newest_id = self._store.newest_id()
        self._publisher.confirm_route()
        while not self.stopping and self._forward_batch(newest_id):
            pass

    def run(self) -> None:
        """Forward until stopped. Outages are waited out, and any other failure is raised."""
        working = False
        delay = POLL_SECONDS
        while not self.stopping:
            try:
                if not working:
                    self._publisher.confirm_route()
                found = self._forward_batch(None)
            except TidegateError as error:
                if (
                    not isinstance(error, ServerUnavailable)
                    and error.code != "DATABASE_UNAVAILABLE"
                ):
                    raise
                logger.warning("%s (trying again in %g s)", error.message, delay)
                self._pause(delay)
                working, delay = False, min(2 * delay, LONGEST_RETRY_SECONDS)
                continue
            if not working:
                logger.info("Relaying events")
            working, delay = True, POLL_SECONDS
            if not found:
                self._pause(POLL_SECONDS)

    def _forward_batch(self, up_to_id: int | None) -> bool:
        """Whether any event was waiting."""
        events = self._store.waiting(BATCH_SIZE, up_to_id)
        acknowledged = []
        try:
            for event in events:
                if self.stopping:
                    break
                if (refusal := self._publisher.publish(event)) is None:
                    acknowledged.append(event)
                    continue
                self._store.set_aside(event, refusal)
                self.refused += 1
                logger.error(
                    "Event %s (%s) is set aside. See `tidegate outbox refused`. %s",
                    *(event.event_id, event.type, refusal),
                )
        finally:
            if acknowledged:
                self._store.remove(acknowledged)
                self.forwarded += len(acknowledged)
        return bool(events)

    def _pause(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        while not self.stopping and (left := until - time.monotonic()) > 0:
            time.sleep(min(left, POLL_SECONDS))
