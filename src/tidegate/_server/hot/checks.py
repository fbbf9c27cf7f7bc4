"""The check and batch routes. The fast lane and the ASGI route both call these."""

import asyncio
from collections.abc import Sequence

from tidegate._core.verdict import Verdict
from tidegate._counters.store import Store
from tidegate._server.hot.lanes import Reply
from tidegate._server.hot.parsing import parse_batch, parse_check
from tidegate._server.hot.rendering import render_verdict


class CheckLane:
    path = "/v1/ratelimit/check"
    tolerant = True
    render = staticmethod(render_verdict)

    def __init__(self, store: Store) -> None:
        self._store = store

    def start(self, workspace_id: str, body: bytes, reply: Reply) -> None:
        terms, space, tenant, key = parse_check(workspace_id, body)
        self._store.submit(terms, space, tenant, key, reply)


class BatchLane:
    path = "/v1/ratelimit/batch"
    tolerant = True

    def __init__(self, store: Store) -> None:
        self._store = store

    def start(self, workspace_id: str, body: bytes, reply: Reply) -> None:
        checks = parse_batch(workspace_id, body)
        gathering = _Gathering(len(checks), reply)
        for terms, space, tenant, key in checks:
            self._store.submit(terms, space, tenant, key, _Place(gathering))

    def render(self, result: Sequence[Verdict]) -> bytes:
        return b'{"verdicts":[%b]}' % b",".join([render_verdict(each, False) for each in result])


class _Gathering:
    __slots__ = ("missing", "reply", "verdicts")

    def __init__(self, count: int, reply: Reply) -> None:
        self.missing = count
        self.reply = reply
        self.verdicts: list[Verdict | None] = []


class _Place:
    """One check's place in a batch's reply. Verdicts may arrive out of order in an outage."""

    __slots__ = ("_gathering", "_index")

    def __init__(self, gathering: _Gathering) -> None:
        self._gathering = gathering
        self._index = len(gathering.verdicts)
        gathering.verdicts.append(None)

    def get_loop(self) -> asyncio.AbstractEventLoop:
        return self._gathering.reply.get_loop()

    def done(self) -> bool:
        return self._gathering.reply.done()

    def set_result(self, verdict: Verdict) -> None:
        gathering = self._gathering
        gathering.verdicts[self._index] = verdict
        gathering.missing -= 1
        if not gathering.missing:
            gathering.reply.set_result(gathering.verdicts)
