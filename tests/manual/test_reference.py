"""Each public name and each command explains itself, and the site refuses a broken link."""

import json
import re
import shutil
import subprocess
import sys

import typer
from typer.testing import CliRunner

from scripts.python_reference import sections
from scripts.reference import cli_commands
from tests.compatibility.surface import ADDED, RELEASED, recorded
from tests.manual.pages import ROOT
from tidegate._cli.commands import command_line


def public_entries():
    entries = [entry for _, _, entries in sections() for entry in entries]
    return entries + [member for entry in entries for member in entry.members]


def test_every_public_name_has_a_docstring():
    assert [each.name for each in public_entries() if len((each.doc or "").split()) < 3] == []


def test_every_exported_name_is_in_the_reference():
    facts = recorded(RELEASED) | recorded(ADDED)
    exported = {
        found[1]
        for fact in facts
        if (found := re.fullmatch(r"python (tidegate(\.[a-z]+)?\.\w+)", fact))
    }
    assert len(exported) > 20
    assert exported - {each.name for each in public_entries()} == set()


def test_every_command_and_parameter_has_help():
    for path, command in cli_commands():
        assert command.help, path
        assert [each.name for each in command.params if not each.help] == [], path


def test_help_shows_no_python_type_and_cuts_no_summary():
    app = command_line()
    groups = [[name] for name in typer.main.get_command(app).commands]
    for words in [[], *groups, ["key", "create"], ["outbox", "retry"], ["policy", "replay"]]:
        done = CliRunner().invoke(app, [*words, "--help"], terminal_width=78)
        assert done.exit_code == 0
        assert re.findall(r"<[\w\[\] |]+>|\w\.\.\.$", done.output, re.MULTILINE) == [], words


def test_the_site_is_searchable_and_refuses_broken_links(tmp_path):
    def build(links):
        (tmp_path / "docs/guide.md").write_text(f"# A guide\n\n## `retry_after_ms`\n\n{links}\n")
        command = [sys.executable, "-m", "mkdocs", "build"]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    for folder in ("docs", "scripts"):
        (tmp_path / folder).mkdir()
    for name in ("mkdocs.yml", "scripts/manual_site.py"):
        shutil.copy(ROOT / name, tmp_path / name)
    index = "| Part | Pages |\n|---|---|\n| Guides | [A guide](docs/guide.md) |\n"
    (tmp_path / "README.md").write_text(f"# Home\n\n## Manual\n\n{index}")
    (tmp_path / "app.py").write_text("")

    done = build("[Here](#retry_after_ms), [home](../README.md#manual), [a file](../app.py)")
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "site/app.py").exists()
    found = json.loads((tmp_path / "site/search/search_index.json").read_text())["docs"]
    assert "docs/guide.html#retry_after_ms" in [each["location"] for each in found]

    done = build("[No anchor](../README.md#absent), [no file](../gone.py)")
    assert done.returncode != 0
    assert "#absent" in done.stderr and "gone.py" in done.stderr
