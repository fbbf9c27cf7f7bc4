"""A reader at a shell, who types a block's commands and copies what earlier ones printed."""

import os
import re
import shlex
import subprocess
from contextlib import ExitStack, chdir
from pathlib import Path
from unittest.mock import patch

from tests.manual.pages import ROOT, filled
from tests.support.cli import invoke
from tests.support.postgres_server import postgres_program
from tests.support.processes import Service
from tests.support.tidegate_server import TIDEGATE, environment

# Commands that go on running, and what each prints once it is ready.
_LASTING = {
    "uvicorn ": "Uvicorn running",
    "tidegate serve": "Tidegate is serving",
    "tidegate demo": "Ctrl-C",
    "tidegate outbox relay": "Relaying events",
}
# The manual's placeholders, by the command and the field that give their values.
_COPIED = {
    "key create": {"id": "KEY_ID", "key": "tg_live_…"},
    "webhook create": {"id": "WEBHOOK_ID", "secret": "whsec_…"},
    "workflow create": {"id": "WORKFLOW_ID", "secret": "whsec_…", "run_url": "RUN_URL"},
}


class _Lasting(Service):
    def __init__(self, command, ready, log, **popen):
        super().__init__(["bash", "-c", command], None, log, **popen)
        self._ready = ready

    def is_ready(self):
        return self._ready in self.output()


class Terminal(ExitStack):
    """It starts in `folder`, which has the checkout's examples. `real` fills in placeholders."""

    def __init__(self, folder, real, **settings):
        super().__init__()
        self.folder, self.real, self.running = folder, real, []
        (folder / "examples").symlink_to(ROOT / "examples")
        path = [TIDEGATE.parent, Path(postgres_program("pg_dump")).parent, os.environ["PATH"]]
        self.env = environment(folder, data_dir="", **settings)
        self.env |= {"PATH": os.pathsep.join(map(str, path)), "TMPDIR": str(folder)}

    def type(self, text):
        """Each command's output. Only one whose comment says `denied` may fail, and it must."""
        outputs = []
        *earlier, last = _commands(text)
        for command in earlier:
            assert command.endswith("&") or not _sign_of_life(command), f"{command} never returns"
        for written in (*earlier, last):
            status, output = self._run(filled(written, self.real))
            assert status == int("# denied" in written), f"{written}\n{output}"
            for name, placeholder in _COPIED.get(" ".join(written.split()[1:3]), {}).items():
                self.real[placeholder] = fields(output)[name]
            outputs.append(output)
        return outputs

    def _run(self, command):
        if ready := _sign_of_life(command):
            log = self.folder / f"log-{len(self.running)}"
            lasting = _Lasting(command.rstrip("&"), ready, log, cwd=self.folder, env=self.env)
            self.running.append(self.enter_context(lasting))
            return 0, lasting.output()
        if command.startswith("export "):
            self.env |= dict(word.split("=", 1) for word in self._words(command)[1:])
            return 0, ""
        if command.startswith("tidegate "):
            # In this process, since a new one spends seconds on its imports.
            with patch.dict(os.environ, self.env, clear=True), chdir(self.folder):
                result = invoke(self._words(command)[1:], typed="y\n")
            return result.exit_code, result.output
        done = self._bash(command)
        return done.returncode, done.stdout if done.returncode == 0 else done.stderr

    def _words(self, command):
        return self._bash(rf"printf '%s\0' {command}").stdout.split("\0")[:-1]

    def _bash(self, command):
        options = {"cwd": self.folder, "env": self.env, "capture_output": True, "text": True}
        return subprocess.run(["bash", "-uc", command], timeout=60, **options)


def fields(output):
    """The record that a command printed."""
    return dict(re.findall(r"^(\w+) +(.*)", output, re.MULTILINE))


def _sign_of_life(command):
    return next((ready for name, ready in _LASTING.items() if name in command), None)


def _commands(text):
    """A command goes on past a backslash, and while a quote is open."""
    command = ""
    for line in text.splitlines(keepends=True):
        command += line
        try:
            shlex.split(command.rstrip("\n"), comments=True)
        except ValueError:
            continue
        yield command.strip()
        command = ""
    assert not command, f"{command} never ends"
