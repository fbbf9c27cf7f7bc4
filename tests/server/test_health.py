from tests.support.node import Node


async def test_signals_need_a_valid_secret_key(node):
    assert (await node.call("GET", "/health/live", key=None)).json == {"status": "ok"}
    for key in (None, "krsk_wrong"):
        answer = await node.call("GET", "/health/ready", key=key)
        assert (answer.status, answer.json) == (200, {"status": "ok"})
    assert (await node.call("GET", "/health/ready")).json == {
        "status": "ok",
        "signals": {"apiRateLimiter": {"metering": "metered", "lostAt": None, "uncountedCalls": 0}},
    }


async def test_a_load_balancer_may_probe_with_head(node, tmp_path):
    async def statuses():
        answers = [await node.call("HEAD", f"/health/{to}", key=None) for to in ("live", "ready")]
        return [answer.status for answer in answers]

    assert await statuses() == [200, 200]
    (tmp_path / "data/tidegate.db").rename(tmp_path / "away.db")
    assert await statuses() == [200, 503]


async def test_a_store_down_at_boot_shows_in_signals_but_not_in_the_status(tmp_path, clock, redis):
    redis.kill()
    async with Node(tmp_path, clock.time, redis_url=redis.url) as node:
        answer = await node.call("GET", "/health/ready")
    assert answer.status == 200
    assert answer.json["signals"]["apiRateLimiter"] == {
        "metering": "unmetered",
        "lostAt": "2100-01-01T00:00:00Z",
        "uncountedCalls": 0,
    }
