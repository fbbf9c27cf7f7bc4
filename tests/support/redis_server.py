import os

import redis
import trustme
from redis.backoff import NoBackoff
from redis.retry import Retry

from tests.support.processes import Service, free_port, program


class Tls:
    """A certificate for 127.0.0.1, or for `names`, and the authority that signed it."""

    def __init__(self, folder, *names):
        self._authority, self.ca = trustme.CA(), folder / "ca.pem"
        self._authority.cert_pem.write_to_path(self.ca)
        self._pem = self.issue(*names or ["127.0.0.1"])

    def issue(self, *names):
        """Returns the path of a new certificate, with its key."""
        path = self.ca.with_name(f"{names[0]}.pem")
        self._authority.issue_cert(*names).private_key_and_cert_chain_pem.write_to_path(path)
        return path

    def server_options(self, port):
        options = ["--port", 0, "--tls-port", port, "--tls-ca-cert-file", self.ca]
        options += ["--tls-cert-file", self._pem, "--tls-key-file", self._pem]
        return [*options, "--tls-auth-clients", "no", "--tls-replication", "yes"]

    def client_options(self):
        return {"ssl": True, "ssl_ca_certs": str(self.ca), "ssl_check_hostname": False}


class Redis(Service):
    """Set TEST_REDIS_SERVER to test with another build, such as valkey-server."""

    def __init__(self, folder, *options, tls=None, config=()):
        port, server = free_port(), program(os.environ.get("TEST_REDIS_SERVER", "redis-server"))
        command = [server, *config, "--bind", "127.0.0.1", "--dir", folder]
        command += tls.server_options(port) if tls else ["--port", port]
        command += options if config else ["--save", "", *options]
        self.login = tls.client_options() if tls else {}
        super().__init__(command, port, folder / f"redis-{port}.log")
        self.url = f"redis://127.0.0.1:{port}"

    def call(self, *command, **login):
        """One command, on a connection of its own."""
        options = {"retry": Retry(NoBackoff(), 0), **self.login, **login}
        with redis.Redis("127.0.0.1", self.port, **options) as client:
            return client.execute_command(*command)

    def script_calls(self):
        """How many script calls ran."""
        stats = self.call("INFO", "commandstats")
        rows = [stats.get(f"cmdstat_{name}", {}) for name in ("eval", "evalsha")]
        return sum(row.get("calls", 0) - row.get("failed_calls", 0) for row in rows)
