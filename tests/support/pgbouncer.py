import os
import shutil
import tempfile
from pathlib import Path

from tests.support.processes import Service, free_port, program


class PgBouncer(Service):
    """A transaction pooler in front of `postgres`, which shares three server connections out."""

    def __init__(self, postgres):
        self.folder = Path(tempfile.mkdtemp(prefix="tidegate-pgbouncer-"))
        port, self._postgres = free_port(), postgres
        (self.folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={postgres.port} user=tidegate\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            "auth_type = any\npool_mode = transaction\ndefault_pool_size = 3\n"
            "server_round_robin = 1\n"
        )
        # PgBouncer refuses to run as root.
        owner = {"user": "postgres"} if os.geteuid() == 0 else {}
        if owner:
            shutil.chown(self.folder, **owner)
        command = [program("pgbouncer"), "pgbouncer.ini"]
        super().__init__(command, port, self.folder / "log", cwd=self.folder, **owner)

    def pooled(self, url):
        """The URL that reaches the same database through the pooler."""
        return url.replace(f":{self._postgres.port}/", f":{self.port}/")

    def __exit__(self, *exc_info):
        self.kill()
        shutil.rmtree(self.folder)
