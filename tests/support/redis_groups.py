"""A real Redis Cluster, and a primary with a replica under real sentinels."""

from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

from tests.support.processes import free_port, wait_until
from tests.support.redis_server import Redis

CHECK_COMMANDS = "+eval +evalsha +time +mget +set +setrange"
# What a secured group starts with: the gate's ACL user has only the documented rights.
SLOT_COMMANDS = "+zadd +zcount +zrem +zremrangebyscore +pexpireat"
GATE_USER = (
    f"gate on >p@ss ~tg:* {CHECK_COMMANDS} {SLOT_COMMANDS} +select +asking +cluster|slots".split()
)
GATE_LOGIN = "gate:p%40ss@"
_QUICK_SYNC = ["--repl-diskless-sync-delay", 0]


class Cluster:
    def __init__(self, nodes, tls):
        self.nodes = nodes
        hosts = ",".join(f"127.0.0.1:{node.port}" for node in nodes)
        self.url = f"redis+cluster://{hosts}"
        if tls:
            self.url = f"rediss+cluster://{GATE_LOGIN}{hosts}?ssl_ca_certs={tls.ca}"

    def call(self, *command):
        return [node.call(*command) for node in self.nodes]

    def owner(self, slot):
        """As the cluster was first laid out."""
        return self.nodes[slot * 3 // 16_384]


@contextmanager
def cluster(folder, *, replica_of=None, tls=None):
    """Three shards, and as a fourth node a replica of the one with the index `replica_of`."""
    with ExitStack() as stack:
        nodes, buses = [], []
        for index in range(3 if replica_of is None else 4):
            buses.append(free_port())
            options = ["--cluster-enabled", "yes", "--cluster-port", buses[-1], *_QUICK_SYNC]
            options += ["--cluster-config-file", f"nodes-{index}.conf", "--user", *GATE_USER]
            options += ["--cluster-require-full-coverage", "no", "--dbfilename", f"{index}.rdb"]
            options += ["--tls-cluster", "yes"] if tls else []
            nodes.append(stack.enter_context(Redis(folder, *options, tls=tls)))
            nodes[-1].id = nodes[-1].call("CLUSTER", "MYID")
            nodes[-1].call("CLUSTER", "SET-CONFIG-EPOCH", index + 1)
        for index, node in enumerate(nodes[:3]):
            first, after = (-(-n * 16_384 // 3) for n in (index, index + 1))
            node.call("CLUSTER", "ADDSLOTSRANGE", first, after - 1)
        for node in nodes:
            for other, bus in zip(nodes, buses, strict=True):
                node.call("CLUSTER", "MEET", "127.0.0.1", other.port, bus)
        settled = (b"cluster_state:ok", b"slots_ok:16384", b"known_nodes:%d\r" % len(nodes))
        for node in nodes:
            wait_until(lambda n=node: all(each in n.call("CLUSTER", "INFO") for each in settled))
        if replica_of is not None:
            nodes[3].call("CLUSTER", "REPLICATE", nodes[replica_of].id)
            _await_replication(nodes[3])
        yield Cluster(nodes, tls)


@contextmanager
def sentinels(folder, tls):
    """The service `main`, secured throughout. The URL's first sentinel is one that is down."""
    with ExitStack() as stack:

        def start(*options, **more):
            server = stack.enter_context(Redis(folder, *options, tls=tls, **more))
            server.login["password"] = "watch" if more else "admin"
            return server

        secured = ["--requirepass", "admin", "--masterauth", "admin", "--user", *GATE_USER]
        primary = start(*secured, *_QUICK_SYNC)
        replica = start(*secured, "--replicaof", "127.0.0.1", primary.port)
        _await_replication(replica)
        config = folder / "sentinel.conf"
        config.write_text(
            f"requirepass watch\nsentinel monitor main 127.0.0.1 {primary.port} 1\n"
            "sentinel auth-pass main admin\nsentinel down-after-milliseconds main 2000\n"
            "sentinel failover-timeout main 5000\n"
        )
        sentinel = start(config=[config, "--sentinel"])
        wait_until(lambda: "ok" in str(sentinel.call("SENTINEL", "REPLICAS", "main")))
        hosts = f"127.0.0.1:{free_port()},127.0.0.1:{sentinel.port}"
        query = f"sentinel_password=watch&ssl_ca_certs={tls.ca}"
        url = f"rediss+sentinel://{GATE_LOGIN}{hosts}/main/2?{query}"
        yield SimpleNamespace(url=url, primary=primary, replica=replica, sentinel=sentinel)


def _await_replication(replica):
    wait_until(lambda: replica.call("INFO", "replication").get("master_link_status") == "up")
