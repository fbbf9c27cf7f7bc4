"""Runs an ASGI application for a request that has reservations, and ends them with its response."""

import asyncio
from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any

import msgspec

from tidegate._sdk.enforcement.outcome import Outcome, Settlement

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Message, Receive, Send], Awaitable[None]]

DISCONNECT_GRACE_SECONDS = 1.0
"""How long a handler keeps its slots after its client has gone, so that it can stop first."""

_MOST_UNREAD_MESSAGES = 16
_STATUS_OF_START = {
    "http.response.start": None,
    "websocket.http.response.start": None,
    "websocket.accept": 101,
    "websocket.close": 403,
}
_BODIES = {"http.response.body", "websocket.http.response.body", "websocket.close"}


class SettlingExchange(msgspec.Struct):
    """Stands between the server and the application for one request."""

    _outcome: Outcome
    _settlement: Settlement
    _send_on: Send
    _send_refusal: Callable[[], Awaitable[None]]
    """Sends the outcome's refusal, in place of the application's response."""
    _refused: BaseException | None = None

    async def run(self, app: App, scope: Message, receive: Receive) -> None:
        settlement = self._settlement
        watch = _DisconnectWatch(receive, settlement) if settlement.needs_disconnects else None
        try:
            await app(scope, receive if watch is None else watch.receive, self._send)
        except Exception as error:
            if settlement.status is None and _holds(error, settlement.refused):
                await self._refuse()
            elif not _holds(error, self._refused):
                settlement.status = settlement.status or 500
                await settlement.end_async(self._outcome)
                raise
        else:
            if not settlement.has_ended:
                await settlement.end_async(self._outcome)
        finally:
            if watch is not None:
                watch.stop()
            if not settlement.has_ended:  # The task was cancelled, and can't wait for this.
                settlement.refused = None  # Any refusal was caught, and is not the response.
                settlement.end(self._outcome)

    def _send(self, message: Message) -> Awaitable[None]:
        settlement, kind = self._settlement, message["type"]
        if settlement.status is None and kind in _STATUS_OF_START and self._refused is None:
            status = _STATUS_OF_START[kind] or message["status"]
            if settlement.has_work and settlement.hides_refusal(status):
                return self._refuse()
            settlement.status = status
        if settlement.has_work:
            return self._send_and_correct(message)
        if kind in _BODIES and not message.get("more_body"):
            settlement.end(self._outcome)
        return self._send_on(message)

    async def _send_and_correct(self, message: Message) -> None:
        if self._refused is not None:
            return
        # It ends first, so that the client's next request finds the slot free on every node.
        if message["type"] in _BODIES and not message.get("more_body"):
            await self._settlement.end_async(self._outcome)
        try:
            await self._send_on(message)
        except OSError:
            self._settlement.is_disconnected = True
            raise

    async def _refuse(self) -> None:
        self._refused = self._settlement.refused
        await self._settlement.end_async(self._outcome)
        await self._send_refusal()


def _holds(error: BaseException, refused: BaseException | None) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return any(_holds(each, refused) for each in error.exceptions)
    return error is refused


class _DisconnectWatch:
    """Reads ahead of the application, which might never ask, to see the client go."""

    def __init__(self, receive: Receive, settlement: Settlement) -> None:
        self._settlement = settlement
        self._messages: asyncio.Queue[Message | Exception] = asyncio.Queue(_MOST_UNREAD_MESSAGES)
        self._grace: asyncio.TimerHandle | None = None
        self._reader = asyncio.create_task(self._read(receive))

    async def receive(self) -> Message:
        message = await self._messages.get()
        if isinstance(message, Exception):
            raise message
        return message

    def stop(self) -> None:
        self._reader.cancel()
        if self._grace is not None:
            self._grace.cancel()

    async def _read(self, receive: Receive) -> None:
        last: Message | Exception
        try:
            while not (last := await receive())["type"].endswith(".disconnect"):
                await self._messages.put(last)
        except Exception as error:
            last = error
        else:
            self._settlement.is_disconnected = True
            release = self._settlement.release_slots
            self._grace = asyncio.get_running_loop().call_later(DISCONNECT_GRACE_SECONDS, release)
        while True:  # As a server does, it repeats the end to whoever asks again.
            await self._messages.put(last)
