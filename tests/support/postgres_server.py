import os
import shutil
import signal
import subprocess
import tempfile
import uuid
from contextlib import suppress
from pathlib import Path

from tests.support.processes import Service, free_port, program

_DEBIAN_FOLDERS = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)


def postgres_program(name):
    return program(name, *_DEBIAN_FOLDERS)


class Postgres(Service):
    """A new cluster. Only with `durable=True`, as in benchmarks, does a commit wait for disk."""

    def __init__(self, durable=False):
        self.folder = Path(tempfile.mkdtemp(prefix="tidegate-postgres-"))
        # PostgreSQL refuses to run as root.
        owner = {"user": "postgres"} if os.geteuid() == 0 else {}
        if owner:
            shutil.chown(self.folder, **owner)
        data, port = self.folder / "data", free_port()
        create = [postgres_program("initdb"), "-D", data, "-U", "tidegate", "-A", "trust"]
        create += ["-E", "UTF8", "--locale=C.UTF-8", "--no-sync"]
        subprocess.run(create, check=True, capture_output=True, cwd=self.folder, **owner)
        command = [postgres_program("postgres"), "-D", data, "-h", "127.0.0.1", "-p", port]
        command += ["-k", self.folder, "-N", 300, *([] if durable else ["-F"])]
        super().__init__(command, port, self.folder / "log", cwd=self.folder, **owner)

    def url(self, database):
        return f"postgresql://tidegate@127.0.0.1:{self.port}/{database}"

    def sql(self, statement, database="postgres"):
        command = [postgres_program("psql"), "-XAtc", statement, self.url(database)]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()

    def new_database(self, template="template1"):
        """The URL of a new database, by default an empty one."""
        name = f"test_{uuid.uuid4().hex}"
        self.sql(f"CREATE DATABASE {name} TEMPLATE {template}")
        return self.url(name)

    def is_ready(self):
        command = [postgres_program("pg_isready"), "-q", "-d", self.url("postgres")]
        return subprocess.run(command).returncode == 0

    def send(self, number):
        # Each backend leads a process group of its own.
        pid = self.process.pid
        super().send(number)
        for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
            with suppress(ProcessLookupError):
                os.kill(int(child), number)

    def kill(self):
        """Stop as in a crash, but without leaving backends or shared memory behind."""
        if self.process and self.process.poll() is None:
            self.thaw()
            self.stop(signal.SIGQUIT)

    def __exit__(self, *exc_info):
        self.kill()
        shutil.rmtree(self.folder)
