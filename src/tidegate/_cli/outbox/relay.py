"""Moves events from the outbox to the server.

Relays take no lock. Each sends the oldest rows, one request at a time, and deletes a row only after
the server has acknowledged it. The server commits a request's events together and in order. So
whichever relay brings an event first, those before it are there already, and the server drops the
other's repeat by its id.
"""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
import urllib3

from tidegate._cli.client import JSON_BODY, Client
from tidegate._cli.outbox.store import Event, OutboxStore
from tidegate._core.errors import TidegateError, invalid
from tidegate._core.events import MAX_EVENTS_PER_BATCH

MAX_REFUSAL_LENGTH = 1_000

_TIMEOUT = urllib3.Timeout(connect=5, read=15)
_TRY_LATER = (408, 429)

BATCH_SIZE = MAX_EVENTS_PER_BATCH
# This stays under nginx's default limit of 1 MB on a body.
BATCH_BYTES = 512 * 1024
POLL_SECONDS = 0.2
LONGEST_RETRY_SECONDS = 10.0

logger = logging.getLogger("tidegate")


class ServerUnavailable(TidegateError):
    """Says that the server gave no clear answer, so the event may or may not be stored."""

    def __init__(self, message: str) -> None:
        super().__init__("LIMITER_UNAVAILABLE", message)


class _Error(msgspec.Struct):
    code: str
    message: str


class _Result(msgspec.Struct):
    """Holds the server's answer to one event of a batch."""

    id: str | None = None
    error: _Error | None = None


class _Body(msgspec.Struct):
    """Holds Tidegate's acknowledgement or its error. A proxy's page has none of these fields."""

    id: str | None = None
    code: str | None = None
    message: str = ""
    results: list[_Result] = []


class _Response(NamedTuple):
    status: int
    body: _Body

    @property
    def is_client_error(self) -> bool:
        return 400 <= self.status < 500 and self.status not in _TRY_LATER

    @property
    def is_refusal(self) -> bool:
        return self.is_client_error and self.body.code is not None and self.body.message != ""

    def __str__(self) -> str:
        words = f"{self.body.code}: {self.body.message}" if self.body.code else None
        return (words or f"HTTP {self.status}")[:MAX_REFUSAL_LENGTH]


class Publisher:
    """Posts events to the server, and tells a refusal from an outage."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._url = client.url
        self._has_warned = False

    def confirm_route(self) -> None:
        """Tries the URL and the key, with a body that can't become an event."""
        response = self._post("/events", {})
        if not response.is_refusal:
            raise self._unavailable(response)
        if response.body.code != "VALIDATION_FAILED":
            raise invalid("TIDEGATE_URL", f"{self._url}/v1/events takes no events ({response})")

    def publish(
        self, events: Sequence[Event], is_stopping: Callable[[], bool]
    ) -> Iterator[tuple[Event, str | None]]:
        """Posts events in order, and yields each with why it was refused, or None if it was not.

        It starts no further request once `is_stopping` returns true.
        """
        for batch in _batches(events):
            if len(batch) > 1 and not is_stopping() and (refusals := self._publish_batch(batch)):
                yield from zip(batch, refusals, strict=True)
                continue
            for event in batch:
                if is_stopping():
                    return
                yield event, self._publish_one(event)

    def _publish_batch(self, events: Sequence[Event]) -> list[str | None] | None:
        """Returns each event's refusal, or None if the events must be sent one at a time."""
        response = self._post("/events/batch", {"events": [_fields(each) for each in events]})
        if response.is_client_error:  # Release 0.1 has no such route, and a proxy may refuse it.
            if not self._has_warned:
                message = "%s/v1/events/batch answered %s. Sending events singly, which is slower."
                logger.warning(message, self._url, response)
            self._has_warned = True
            return None
        results = response.body.results
        is_complete = len(results) == len(events) and all(
            result.error or result.id == event.event_id.lower()
            for event, result in zip(events, results, strict=True)
        )
        if response.status != 200 or not is_complete:
            raise self._unavailable(response)
        return [
            f"{each.error.code}: {each.error.message}"[:MAX_REFUSAL_LENGTH] if each.error else None
            for each in results
        ]

    def _publish_one(self, event: Event) -> str | None:
        response = self._post("/events", _fields(event))
        if response.status in (200, 202) and response.body.id == event.event_id.lower():
            return None
        if response.status == 413:  # A proxy may have a lower limit than Tidegate.
            return f"REQUEST_BODY_TOO_LARGE: {self._url} answered {response}"
        if not response.is_refusal:
            raise self._unavailable(response)
        # A fault that every event would meet must not set them all aside.
        self.confirm_route()
        return str(response)

    def _post(self, path: str, body: dict[str, Any]) -> _Response:
        data = msgspec.json.encode(body)
        try:
            reply = self._client.send("POST", path, JSON_BODY, body=data, timeout=_TIMEOUT)
        except urllib3.exceptions.LocationValueError:
            raise invalid("TIDEGATE_URL", "must be an http or https URL") from None
        except urllib3.exceptions.HTTPError as error:
            raise ServerUnavailable(f"No answer from {self._url}: {error}") from None
        try:
            response = _Response(reply.status, msgspec.json.decode(reply.data, type=_Body))
        except (msgspec.DecodeError, UnicodeDecodeError):
            response = _Response(reply.status, _Body())
        if response.body.code in ("UNAUTHENTICATED", "FORBIDDEN"):
            message = f"{self._url} refused TIDEGATE_SECRET_KEY. The events are still waiting."
            raise TidegateError(response.body.code, message)
        return response

    def _unavailable(self, response: _Response) -> ServerUnavailable:
        note = "" if response.body.code else ", which did not come from Tidegate"
        return ServerUnavailable(f"{self._url} answered {response}{note}")


def _fields(event: Event) -> dict[str, Any]:
    labels = {"tenant_id": event.tenant_id, "env": event.env, "type": event.type}
    return {"id": event.event_id, **labels, "data": msgspec.Raw(event.data)}


def _batches(events: Sequence[Event]) -> Iterator[list[Event]]:
    """Splits events into batches whose data is at most BATCH_BYTES, or is that of one event."""
    batch: list[Event] = []
    total = 0
    for event in events:
        size = len(event.data.encode())
        if batch and total + size > BATCH_BYTES:
            yield batch
            batch, total = [], 0
        batch.append(event)
        total += size
    if batch:
        yield batch


class Relay:
    """Forwards an outbox's events in order, and sets aside those that the server refuses."""

    def __init__(self, store: OutboxStore, publisher: Publisher) -> None:
        self._store = store
        self._publisher = publisher
        self.stopping = False  # A plain flag, so that a signal handler may set it.
        self.forwarded = 0
        self.refused = 0

    def run_once(self) -> None:
        """Forwards what is there now. It ends even if events come faster than they go."""
        newest_id = self._store.newest_id()
        self._publisher.confirm_route()
        while not self.stopping and self._forward_batch(newest_id):
            pass

    def run(self) -> None:
        """Forwards until it is stopped. It outlasts an outage, and raises any other failure."""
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
        """Forwards the oldest events, and returns whether any was waiting."""
        events = self._store.waiting(BATCH_SIZE, up_to_id)
        acknowledged = []
        try:
            for event, refusal in self._publisher.publish(events, lambda: self.stopping):
                if refusal is None:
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
