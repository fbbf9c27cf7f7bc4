"""Posting an outbox's event, and what each answer means for it."""

from typing import Any, NamedTuple

import msgspec
import urllib3

from tidegate._cli.client import JSON_BODY, Client
from tidegate._cli.outbox.store import Event
from tidegate._core.errors import TidegateError, invalid

MAX_REFUSAL_LENGTH = 1_000

_TIMEOUT = urllib3.Timeout(connect=5, read=15)
_TRY_LATER = (408, 429)


class ServerUnavailable(TidegateError):
    """No word on the event, which may or may not have been stored."""

    def __init__(self, message: str) -> None:
        super().__init__("LIMITER_UNAVAILABLE", message)


class _Body(msgspec.Struct):
    """Tidegate's acknowledgement or its error. A proxy's page has none of these fields."""

    id: str | None = None
    code: str | None = None
    message: str = ""


class _Answer(NamedTuple):
    status: int
    body: _Body

    @property
    def is_refusal(self) -> bool:
        ours = self.body.code is not None and self.body.message != ""
        return ours and 400 <= self.status < 500 and self.status not in _TRY_LATER

    def __str__(self) -> str:
        words = f"{self.body.code}: {self.body.message}" if self.body.code else None
        return (words or f"HTTP {self.status}")[:MAX_REFUSAL_LENGTH]


class Publisher:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._url = client.url

    def confirm_route(self) -> None:
        """Try the URL and the key, with a body that can't become an event."""
        answer = self._post({})
        if not answer.is_refusal:
            raise self._unavailable(answer)
        if answer.body.code != "VALIDATION_FAILED":
            raise invalid("TIDEGATE_URL", f"{self._url}/v1/events takes no events ({answer})")

    def publish(self, event: Event) -> str | None:
        """None once the server has the event, or else why it will not take it."""
        fields = {"tenant_id": event.tenant_id, "env": event.env, "type": event.type}
        answer = self._post({"id": event.event_id, **fields, "data": msgspec.Raw(event.data)})
        if answer.status in (200, 202) and answer.body.id == event.event_id.lower():
            return None
        if answer.status == 413:  # A proxy may have a lower limit than Tidegate.
            return f"REQUEST_BODY_TOO_LARGE: {self._url} answered {answer}"
        if not answer.is_refusal:
            raise self._unavailable(answer)
        # A fault that every event would meet must not set them all aside.
        self.confirm_route()
        return str(answer)

    def _post(self, body: dict[str, Any]) -> _Answer:
        data = msgspec.json.encode(body)
        try:
            reply = self._client.send("POST", "/events", JSON_BODY, body=data, timeout=_TIMEOUT)
        except urllib3.exceptions.LocationValueError:
            raise invalid("TIDEGATE_URL", "must be an http or https URL") from None
        except urllib3.exceptions.HTTPError as error:
            raise ServerUnavailable(f"No answer from {self._url}: {error}") from None
        try:
            answer = _Answer(reply.status, msgspec.json.decode(reply.data, type=_Body))
        except (msgspec.DecodeError, UnicodeDecodeError):
            answer = _Answer(reply.status, _Body())
        if answer.body.code in ("UNAUTHENTICATED", "FORBIDDEN"):
            message = f"{self._url} refused TIDEGATE_SECRET_KEY. The events are still waiting."
            raise TidegateError(answer.body.code, message)
        return answer

    def _unavailable(self, answer: _Answer) -> ServerUnavailable:
        stranger = "" if answer.body.code else ", which did not come from Tidegate"
        return ServerUnavailable(f"{self._url} answered {answer}{stranger}")
