"""Ends a request's reservations when its response does, under WSGI and in Django."""

from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from typing import Any
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from tidegate._sdk.enforcement.outcome import Outcome, Settlement


def run_and_settle(
    app: WSGIApplication,
    environ: WSGIEnvironment,
    start_response: StartResponse,
    outcome: Outcome,
    refuse: Callable[[], list[bytes]],
) -> Iterable[bytes]:
    """Calls the application. `refuse` sends the outcome's refusal in place of its response."""
    settlement = outcome.settlement
    assert settlement is not None
    settlement.always_blocks = True
    body = SettlingBody(outcome, settlement, refuse)

    def start(status: str, headers: list[tuple[str, str]], exc_info: Any = None) -> Any:
        code = int(status[:3])
        if settlement.status is None and settlement.hides_refusal(code):
            return lambda chunk: None
        settlement.status = code
        body.expect_length(next((v for k, v in headers if k.lower() == "content-length"), ""))
        return start_response(status, headers, exc_info)

    try:
        body.chunks = app(environ, start)
    except BaseException as error:
        if body.note_failure(error):
            return refuse()
        raise
    if settlement.status is not None and isinstance(body.chunks, list | tuple):
        settlement.end(outcome)
        return body.chunks
    return body


class SettlingBody:
    """A response's body, which ends the reservations once it is sent, has failed or is closed."""

    def __init__(
        self, outcome: Outcome, settlement: Settlement, refuse: Callable[[], list[bytes]] = list
    ) -> None:
        self.chunks: Iterable[bytes] = ()
        self.has_started = False
        self._outcome, self._settlement, self._refuse = outcome, settlement, refuse
        self._bytes_left: int | None = None

    def expect_length(self, content_length: str) -> None:
        self._bytes_left = int(content_length) if content_length.isdecimal() else None

    def __iter__(self) -> Iterator[bytes]:
        settlement, last = self._settlement, []
        try:
            for chunk in self.chunks:
                if settlement.status is None:  # Only a response that is replaced has none by now.
                    break
                if self._bytes_left is not None:
                    self._bytes_left -= len(chunk)
                if self._bytes_left is not None and self._bytes_left <= 0:
                    # The client stops waiting at this chunk, and must then find its slot free.
                    last.append(chunk)
                    if len(last) > 1:
                        yield last.pop(0)
                else:
                    self.has_started = self.has_started or bool(chunk)
                    yield chunk
        except Exception as error:
            if not self.note_failure(error):
                raise
        settlement.end(self._outcome)
        yield from last if self._outcome.refusal is None or settlement.status else self._refuse()

    def note_failure(self, error: BaseException) -> bool:
        """Ends the reservations, and returns whether the error is a refusal that must be sent."""
        settlement = self._settlement
        is_refusal = settlement.status is None and error is settlement.refused
        if isinstance(error, Exception) and not (is_refusal or self.has_started):
            settlement.status = 500
        settlement.end(self._outcome)
        return is_refusal

    def close(self) -> None:
        """If the body has not been read to its end, the client has gone."""
        self._settlement.is_disconnected = True
        try:
            if hasattr(self.chunks, "close"):  # A generator may still settle, as it unwinds.
                self.chunks.close()
        finally:
            self._settlement.end(self._outcome)


async def settling_stream(
    chunks: AsyncIterator[bytes], outcome: Outcome, settlement: Settlement
) -> AsyncIterator[bytes]:
    """Does for an asynchronous body what `SettlingBody` does."""
    try:
        async for chunk in chunks:
            yield chunk
        await settlement.end_async(outcome)
    except BaseException as error:
        settlement.is_disconnected = not isinstance(error, Exception)
        if hasattr(chunks, "aclose"):
            await chunks.aclose()
        raise
    finally:
        settlement.end(outcome)
