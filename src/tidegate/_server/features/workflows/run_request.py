"""Describes a request for a run, from any source."""

import uuid
from typing import Any, NamedTuple

import msgspec

from tidegate._core.bounds import MB
from tidegate._core.errors import TidegateError, invalid
from tidegate._core.limits import Limit
from tidegate._core.refusals import body_too_large
from tidegate._core.verdict import Verdict
from tidegate._server.features.workflows.queues import Queue
from tidegate._server.features.workflows.shapes import Mode, Source

MAX_INPUT_BYTES = 1 * MB
SMALL_INPUT_BYTES = 1024
MAX_CONTENT_TYPE_LENGTH = 500


class Input(NamedTuple):
    """Holds the body that the target is sent, with its type and encoding."""

    body: bytes = b"{}"
    content_type: str | None = "application/json"
    content_encoding: str | None = None

    def check(self) -> None:
        if len(self.body) > MAX_INPUT_BYTES:
            raise body_too_large(MAX_INPUT_BYTES)
        headers = {"Content-Type": self.content_type, "Content-Encoding": self.content_encoding}
        for name, value in headers.items():
            if value and not is_plain_header(value):
                raise invalid(name, f"must be at most {MAX_CONTENT_TYPE_LENGTH} ASCII characters")


def is_plain_header(value: str) -> bool:
    plain = value.replace("\t", " ")
    return len(plain) <= MAX_CONTENT_TYPE_LENGTH and plain.isascii() and plain.isprintable()


class SharedInput(msgspec.Struct):
    """Names an input that several runs of one transaction have, so that it is stored once."""

    id: str = msgspec.field(default_factory=lambda: str(uuid.uuid4()))
    is_stored: bool = False


class RunRequest(msgspec.Struct, kw_only=True):
    """Asks for one run. Admission records its decision in the later fields."""

    workflow_id: str
    queue_id: str
    source: Source
    input: Input = Input()
    shared_input: SharedInput | None = None
    run_id: str = msgspec.field(default_factory=lambda: str(uuid.uuid4()))
    event_type: str | None = None
    url_mode: Mode | None = None
    """Which run URL it came through, if any."""
    token_digest: bytes | None = None
    is_retry: bool = False

    # Admission fills in the rest.
    workflow: Any = None
    verdict: Verdict | None = None
    """An allowed one is kept if the transaction is tried again, so no run pays twice."""
    denied_by: Limit | None = None
    stage: str | None = None
    """The stage that the run was stored in, or None if it was not admitted."""
    error: TidegateError | None = None
    """Why it never came before the budget."""
    storage_error: TidegateError | None = None
    """Set if its tenant has no room for its input. It is then refused, and spends no budget."""
    is_recorded: bool = False

    @property
    def added_bytes(self) -> int:
        """Returns what storing its input would add to its tenant's stored bytes."""
        is_stored = self.shared_input is not None and self.shared_input.is_stored
        return 0 if is_stored or len(self.input.body) <= SMALL_INPUT_BYTES else len(self.input.body)

    @property
    def budget(self) -> Mode:
        return "sync" if self.url_mode == "sync" else "async"

    def row(self, queue: Queue, position: int, now: int) -> dict[str, Any]:
        return queue.owners | {
            "id": self.run_id,
            "workflow_id": self.workflow_id,
            "position": position,
            "place": position,
            "source": self.source,
            "event_type": self.event_type,
            "metered": self.verdict is None or self.verdict.metered,
            "created_ms": now,
            "content_type": self.input.content_type,
            "content_encoding": self.input.content_encoding,
        }
