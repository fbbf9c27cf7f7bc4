"""Real processes on one PostgreSQL: starting together, and stopping."""

import asyncio
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.support.node import Node
from tests.support.processes import eventually, is_listening
from tests.support.receiver import Receiver
from tests.support.tidegate_server import Tidegate, create_workspace
from tests.support.wire import Wire, request
from tidegate._server.features.workspaces.service import NewWorkspace


@pytest.mark.slow
def test_nodes_that_start_together_migrate_once_and_make_one_workspace(tmp_path, postgres, redis):
    url = postgres.new_database()
    folders = [tmp_path / name for name in "abc"]
    for folder in folders:
        folder.mkdir()
    nodes = [Tidegate(folder, database_url=url, redis_url=redis.url) for folder in folders]
    with ExitStack() as stack, ThreadPoolExecutor(3) as pool:
        list(pool.map(stack.enter_context, nodes))
    assert postgres.sql("SELECT count(*) FROM workspaces", url.rpartition("/")[2]) == "1"
    assert len(list(tmp_path.glob("*/data/secret-key"))) == 1


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 2])
async def test_sigterm_finishes_requests_flushes_usage_and_gives_up_leases(
    tmp_path, postgres, redis, workers
):
    settings = {"database_url": postgres.new_database(), "redis_url": redis.url}
    settings |= {"outbound_allow": "127.0.0.1", "lease_seconds": 3_600, "store_timeout_ms": 60_000}
    workspace = NewWorkspace(**create_workspace(tmp_path, **settings))
    async with Receiver() as receiver:
        async with Node(tmp_path, workspace=workspace, **settings) as node:
            key = await node.new_key()
            owner = {"tenant_id": key["tenant_id"]}
            await node.ok("POST", "/v1/webhooks", owner | {"url": receiver.url})
        receiver.hold()

        with Tidegate(tmp_path, "--workers", workers, **settings) as server:
            event = request(workspace.secret_key, owner | {"type": "a.b", "data": 1}, "/v1/events")
            question = {"project_id": workspace.project_id, "key": key["key"]}
            verify = request(workspace.secret_key, question, "/v1/keys/verify")
            async with Wire(server.port) as wire:
                assert (await wire.exchange(event)).status == 202
                await receiver.got(1)
                await wire.exchange(verify)
                redis.call("CLIENT", "PAUSE", 60_000, "WRITE")
                await wire.send(verify)
                await eventually(lambda: redis.call("INFO", "clients")["blocked_clients"])
                server.process.send_signal(signal.SIGTERM)
                await eventually(lambda: workers > 1 or not is_listening(server.port))
                redis.call("CLIENT", "UNPAUSE")
                assert (await wire.receive()).json["verdict"]["metered"]
            assert await asyncio.to_thread(server.process.wait, 60) == 0

        receiver.answers.clear()
        async with Node(tmp_path, workspace=workspace, **settings) as node:
            await receiver.got(2)  # Long before the lease would have ended.
            usage = await node.ok("GET", f"/v1/usage?project_id={workspace.project_id}")
    assert sum(row["allowed"] for row in usage["data"]) == 2
