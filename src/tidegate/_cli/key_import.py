"""Defines `tidegate key import`. The server checks every batch before the first is imported."""

import re
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from tidegate._cli.client import Client
from tidegate._cli.key_file import KeyFile, read_key_file
from tidegate._cli.options import Project
from tidegate._cli.output import AsJson, progress, show_record, warn
from tidegate._core.errors import TidegateError, invalid, invalid_fields
from tidegate._core.key_hashes import KEYS_PER_IMPORT

_PLACE = re.compile(r"keys\.(\d+)(?:\.(\w+))?")


def import_keys(
    file: Annotated[str, typer.Argument(help="A CSV file, or - for standard input.")],
    create_tenants: Annotated[
        bool, typer.Option("--create-tenants", help="Create a tenant for each unknown external_id.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check every row, and change nothing.")
    ] = False,
    project: Project = None,
    as_json: AsJson = False,
) -> None:
    """Import another system's keys from a CSV file.

    The file needs a column named hash or key, and one named tenant_id or external_id. It may also
    have env, name, expires_at, permissions, metadata, tenant_name and plan.

    A plain key is hashed here, and is never sent. It is safe to run the command again.
    """
    try:
        data = sys.stdin.buffer.read() if file == "-" else Path(file).read_bytes()
    except OSError as problem:
        raise invalid("FILE", f"can't read {file}: {problem.strerror}") from None
    found = read_key_file(data)
    if found.ignored_columns:
        warn([f"These columns are ignored: {', '.join(map(repr, found.ignored_columns))}."])
    client = Client()
    batches = _Batches(client, client.project(project), found, create_tenants)
    imported, tenants_created = batches.check()
    if not dry_run:
        imported = batches.send()
    counts = {"imported": imported, "existing": len(found.keys) - imported}
    show_record(counts | {"tenants_created": tenants_created, "dry_run": dry_run}, as_json)


class _Batches:
    def __init__(self, client: Client, project_id: str, file: KeyFile, create_tenants: bool):
        self._client = client
        self._options = {"project_id": project_id, "create_tenants": create_tenants}
        # A key that is given twice is sent once, or two dry runs would each count it as new.
        firsts: dict[str, tuple[int, dict[str, Any]]] = {}
        for line, key in zip(file.lines, file.keys, strict=True):
            firsts.setdefault(key["hash"], (line, key))
        self._rows = list(firsts.values())

    def check(self) -> tuple[int, int]:
        """Returns how many keys and how many tenants are new, or raises for the first bad batch."""
        imported, needed = 0, Counter[tuple[str | None, str | None]]()
        for lines, answer in self._answers("/keys/import/dry-run", "Checking"):
            imported += answer["imported"]
            for room in answer["tenants"]:
                tenant = room["tenant_id"], room["external_id"]
                needed[tenant] += room["needed"]
                if needed[tenant] > room["free"]:
                    raise TidegateError(
                        "API_KEY_LIMIT_REACHED",
                        f"line {lines[room['first_index']]}: its tenant has room for "
                        f"{room['free']:,} more active keys, and the file has at least "
                        f"{needed[tenant]:,}. Raise caps.api_keys.",
                    )
        return imported, sum(tenant_id is None for tenant_id, _ in needed)

    def send(self) -> int:
        imported = 0
        try:
            for _, answer in self._answers("/keys/import", "Importing"):
                imported += answer["imported"]
        except (TidegateError, KeyboardInterrupt):
            # The batch that was under way may have been committed too.
            warn([f"It stopped after at least {imported:,} keys. Run it again to import the rest."])
            raise
        return imported

    def _answers(self, path: str, doing: str) -> Iterator[tuple[list[int], Any]]:
        """Sends each batch, and yields its keys' lines and the answer."""
        size = KEYS_PER_IMPORT.most
        with progress("keys", len(self._rows), size, doing) as advance:
            for start in range(0, len(self._rows), size):
                rows = self._rows[start : start + size]
                lines, body = [line for line, _ in rows], {"keys": [key for _, key in rows]}
                try:
                    answer = self._client.call("POST", path, self._options | body)
                except TidegateError as error:
                    raise _by_line(error, lines) from None
                yield lines, answer
                advance(len(rows))


def _by_line(error: TidegateError, lines: list[int]) -> TidegateError:
    """Rewrites an error that names keys by their place in a batch, to name lines of the file."""

    def line_of(place: re.Match[str]) -> str:
        return f"line {lines[int(place[1])]}" + (f", {place[2]}" if place[2] else "")

    if fields := error.details.get("fieldErrors"):
        return invalid_fields(
            {_PLACE.sub(line_of, place): texts for place, texts in fields.items()}
        )
    message = _PLACE.sub(line_of, error.message, 1)
    if error.code == "NOT_FOUND" and "external_id" in message:
        message += " To create such tenants, pass --create-tenants."
    return TidegateError(error.code, message, error.details)
