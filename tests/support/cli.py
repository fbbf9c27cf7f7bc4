"""The `tidegate` command, run in this process."""

import json
import shlex
from io import BytesIO
from unittest.mock import patch

from typer.testing import CliRunner

from tidegate._cli.commands import command_line


class _Terminal(BytesIO):
    def isatty(self):
        return True


def invoke(words, typed=None):
    """With `typed`, its input is a terminal."""
    stdin = BytesIO() if typed is None else _Terminal(typed.encode())
    # The runner takes only text or bytes, and makes a stream that is no terminal.
    with patch("typer.testing.make_input_stream", return_value=stdin):
        return CliRunner().invoke(command_line(*words[:1]), words, catch_exceptions=False)


def run(command, status=0, typed=None):
    """What it printed, decoded under --json."""
    result = invoke(shlex.split(command), typed)
    assert result.exit_code == status, result.output
    return json.loads(result.stdout) if "--json" in command else result.output
