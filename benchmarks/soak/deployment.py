"""Two nodes on one PostgreSQL and one Redis, all on loopback."""

import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from benchmarks.harness.scratch import scratch_folder
from tests.support.postgres_server import Postgres
from tests.support.redis_server import Redis
from tests.support.tidegate_server import Tidegate, create_workspace
from tidegate._counters.opening import DEFAULT_TIMEOUT_SECONDS


class Node(Tidegate):
    def start(self):
        self.born = time.monotonic()
        return super().start()


@dataclass
class Deployment:
    postgres: Postgres
    redis: Redis
    nodes: list[Node]
    database_url: str
    workspace: dict
    noisy_workspace: dict
    bystander_workspace: dict
    timeout: float
    """In seconds, for a node's call to Redis and for the bystander's call to its node."""

    def sql(self, statement):
        return self.postgres.sql(statement, self.database_url.rpartition("/")[2])


@contextmanager
def deployed(timeout=DEFAULT_TIMEOUT_SECONDS):
    with ExitStack() as stack:
        folder = stack.enter_context(scratch_folder())
        postgres = stack.enter_context(Postgres(durable=True))
        # "Never over" holds while the store keeps its data, so this one keeps every write.
        redis = stack.enter_context(Redis(folder, "--appendonly", "yes", "--appendfsync", "always"))
        settings = {
            "database_url": postgres.new_database(),
            "redis_url": redis.url,
            "outbound_allow": "127.0.0.1",
            "webhook_retry_seconds": "1,1,1,1,1",
            "lease_seconds": 2,
            "store_timeout_ms": round(timeout * 1000),
        }
        workspaces = [create_workspace(folder, **settings) for _ in range(3)]
        nodes = [stack.enter_context(Node(folder, **settings)) for _ in range(2)]
        yield Deployment(postgres, redis, nodes, settings["database_url"], *workspaces, timeout)
