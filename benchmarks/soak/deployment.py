"""Two nodes on one PostgreSQL and a Redis with a replica, all on loopback.

Every connection to a store goes through a relay, so that it can be cut.
"""

import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from benchmarks.harness.scratch import scratch_folder
from tests.support.postgres_server import Postgres
from tests.support.processes import wait_until
from tests.support.redis_server import Redis
from tests.support.relay import Relay
from tests.support.tidegate_server import Tidegate, create_workspace
from tidegate._counters.opening import DEFAULT_TIMEOUT_SECONDS

QUICK_WORK = {
    "outbound_allow": "127.0.0.1",
    "webhook_retry_seconds": "1,1,1,1,1",
    "lease_seconds": 2,
}
# "Never over" holds while the store keeps its data, so this Redis keeps every write.
_DURABLE = ["--appendonly", "yes", "--appendfsync", "always", "--repl-diskless-sync-delay", 0]


class Node(Tidegate):
    def start(self):
        self.born = time.monotonic()
        return super().start()


@dataclass
class Deployment:
    postgres: Postgres
    redis: Redis
    replica: Redis
    replication: Relay
    nodes: list[Node]
    to_postgres: list[Relay]
    to_redis: list[Relay]
    database_url: str
    workspace: dict
    noisy_workspace: dict
    bystander_workspace: dict
    timeout: float
    """In seconds, for a node's call to Redis and for the bystander's call to its node."""

    def sql(self, statement):
        return self.postgres.sql(statement, self.database_url.rpartition("/")[2])

    def await_replication(self):
        """Returns when the replica has every write that was made before this call."""
        mark = str(time.monotonic()).encode()
        self.redis.call("SET", "soak:replicated", mark)

        def has_arrived():
            is_up = self.replica.call("INFO", "replication")["master_link_status"] == "up"
            return is_up and self.replica.call("GET", "soak:replicated") == mark

        wait_until(has_arrived)

    def promote_replica(self):
        """Gives the dead primary's address to the replica, as a hosted Redis does."""
        self.redis, self.replica = self.replica, self.redis
        self.redis.call("REPLICAOF", "NO", "ONE")
        for relay in (*self.to_redis, self.replication):
            relay.kill()
            relay.lead_to(self.redis)
            relay.start()
        self.replica.start()
        wait_until(lambda: not self.replica.call("INFO", "persistence")["loading"])
        self.replica.call("REPLICAOF", "127.0.0.1", self.replication.port)


@contextmanager
def deployed(timeout=DEFAULT_TIMEOUT_SECONDS):
    with ExitStack() as stack:
        start = stack.enter_context
        folder, postgres = start(scratch_folder()), start(Postgres(durable=True))
        for name in "ab":
            (folder / name).mkdir()
        redis, replica = (start(Redis(folder / name, *_DURABLE)) for name in "ab")
        replication, *to_redis = (start(Relay(folder, redis)) for _ in range(3))
        replica.call("REPLICAOF", "127.0.0.1", replication.port)
        to_postgres = [start(Relay(folder, postgres)) for _ in range(2)]
        url = postgres.new_database()
        workspaces = [create_workspace(folder, database_url=url) for _ in range(3)]
        nodes = [
            Node(
                folder,
                database_url=url.replace(f":{postgres.port}/", f":{database.port}/"),
                redis_url=f"redis://127.0.0.1:{counters.port}",
                store_timeout_ms=round(timeout * 1000),
                **QUICK_WORK,
            )
            for database, counters in zip(to_postgres, to_redis, strict=True)
        ]
        yield Deployment(
            *(postgres, redis, replica, replication, [*map(start, nodes)], to_postgres, to_redis),
            *(url, *workspaces, timeout),
        )
