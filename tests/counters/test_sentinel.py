import asyncio

import pytest

from tests.support.checks import check, check_body, left, limit, probes
from tests.support.node import Node
from tests.support.processes import wait_until
from tests.support.redis_groups import sentinels
from tests.support.redis_server import Tls

HUNDRED = limit(100)


@pytest.mark.slow
def test_metering_follows_a_failover_and_keeps_replicated_usage(tmp_path, opener, clock, caplog):
    with sentinels(tmp_path, Tls(tmp_path)) as group:
        stores = [opener(group.url, channel) for channel in ("thread", "loop")]
        assert [left(check(store, HUNDRED)) for store in stores] == [[99], [98]]

        def on(server):
            return server.call("GET", "tg:{s:t:t}:k:k:a:60000:s", db=2)

        wait_until(lambda: on(group.replica) == on(group.primary))
        group.primary.kill()
        assert not any(check(store, HUNDRED).metered for store in stores)

        def named_port():
            return int(group.sentinel.call("SENTINEL", "GET-MASTER-ADDR-BY-NAME", "main")[1])

        wait_until(lambda: named_port() == group.replica.port, seconds=60)
        clock.advance(5_000)
        for store in stores:
            check(store, HUNDRED)
        wait_until(lambda: not probes())
        assert [left(check(store, HUNDRED)) for store in stores] == [[97], [96]]

        async def through_the_server():
            async with Node(tmp_path, redis_url=group.url, store_timeout_ms=10_000) as node:
                return (await node.call("POST", "/v1/ratelimit/check", check_body())).json

        assert asyncio.run(through_the_server())["metered"]

        misnamed = opener(group.url.replace("/main/", "/other/"))
        assert not check(misnamed, HUNDRED).metered
        assert "p@ss" not in caplog.text
