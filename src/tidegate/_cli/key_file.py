"""Reads a CSV of another system's keys, as a spreadsheet or a database saves it.

No message repeats a cell, since any cell of a misaligned row may hold a key.
"""

import csv
import hashlib
import io
import re
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, NamedTuple

from tidegate._cli.key_cells import TimeReader, is_blank, read_id, read_json, read_permissions
from tidegate._core.api_keys import MAX_KEY_LENGTH
from tidegate._core.errors import invalid
from tidegate._core.key_hashes import read_key_hash
from tidegate._core.policy.fields import Problems
from tidegate._core.typos import intended_word

COLUMNS = (
    *("hash", "key", "tenant_id", "external_id", "env", "name", "expires_at", "permissions"),
    *("metadata", "tenant_name", "plan"),
)
_DELIMITERS = ",;\t|"
_HEADER_WITHIN_LINES = 50
# Ignoring a column such as `revoked` or `scopes` would give a key more than it had.
_may_narrow_a_key = re.compile(
    "revok|activ|disabl|enabl|delet|suspend|blocked|banned|status|expir|valid|scope|perm|read_?only"
).search
# Ignoring one of these would make every test key a live one.
_may_hold_the_env = re.compile(
    "(key_|is_?)?(env|environment|mode|live_?mode|live|test|sandbox)"
).fullmatch
_NO_HEADER = (
    "has no header row with a column named hash or key, and one named tenant_id or external_id, "
    f"in its first {_HEADER_WITHIN_LINES} lines"
)


class KeyFile(NamedTuple):
    keys: list[dict[str, Any]]
    """The keys, as the import route takes them."""
    lines: list[int]
    """Where each key's row starts."""
    ignored_columns: list[str]


def read_key_file(data: bytes) -> KeyFile:
    """Raises VALIDATION_FAILED, which names each bad row by its line."""
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as problem:
        line = data.count(b"\n", 0, problem.start) + 1
        raise invalid(f"line {line}", "is not UTF-8; save the file as CSV UTF-8") from None
    lines = list(io.StringIO(text, newline=""))
    start, delimiter = _find_header(lines)
    (_, header), *rows = _rows(lines, start, delimiter)
    names = [_column_name(cell) for cell in header]
    ignored = _check_header(names, f"line {start + 1}")
    records = [(line, cells) for line, cells in rows if list(map(_column_name, cells)) != names]
    place = names.index("expires_at") if "expires_at" in names else len(names)
    times = TimeReader(cells[place] for _, cells in records if place < len(cells))
    readers = _READERS | {"expires_at": times.read}
    with Problems() as problems:
        found = [(line, _key(names, cells, readers, line, problems)) for line, cells in records]
    _refuse_contradictions(found)
    _share_tenant_fields([key for _, key in found])
    return KeyFile([key for _, key in found], [line for line, _ in found], ignored)


def _column_name(cell: str) -> str:
    name = "_".join(cell.lower().replace("-", " ").split())
    return _COLUMN_OF_LETTERS.get(name.replace("_", ""), name)


_COLUMN_OF_LETTERS = {name.replace("_", ""): name for name in COLUMNS}


def _find_header(lines: list[str]) -> tuple[int, str]:
    for index, line in enumerate(islice(lines, _HEADER_WITHIN_LINES)):
        for delimiter in _DELIMITERS:
            names = {_column_name(cell.strip().strip('"')) for cell in line.split(delimiter)}
            if names & {"hash", "key"} and names & {"tenant_id", "external_id"}:
                return index, delimiter
    raise invalid("FILE", _NO_HEADER)


def _rows(lines: list[str], start: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Yields the first line and the cells of each row that is not empty."""
    # Without `strict`, one stray quote would silently swallow every row after it.
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    line = start + 1
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield line, cells
            line = start + reader.line_num + 1
    except csv.Error as problem:
        raise invalid(f"line {line}", f"is not valid CSV, so check its quotes: {problem}") from None


def _check_header(names: list[str], place: str) -> list[str]:
    """Returns the columns that are safe to ignore, and refuses any others that are unknown."""
    unknown = [name for name in names if name and name not in COLUMNS]
    for name in COLUMNS:
        if names.count(name) > 1:
            raise invalid(place, f"has the column {name} twice")
    for name in unknown:
        if meant := intended_word(name, [each for each in COLUMNS if each not in names]):
            raise invalid(place, f"has the unknown column {name!r}; did you mean {meant!r}?")
        if _may_hold_the_env(name) and "env" not in names:
            problem = f"has the column {name!r}, which would be ignored, so all keys would be live"
            raise invalid(place, f"{problem}. Put live or test in a column named env")
        if _may_narrow_a_key(name):
            raise invalid(
                place,
                f"has the column {name!r}, which would be ignored. Leave out keys that no longer "
                "work, put expiry in expires_at and scopes in permissions, and remove the column",
            )
    return unknown


def _hash_of_key(key: str) -> str:
    if len(read_id(key)) > MAX_KEY_LENGTH or not key.isprintable():
        raise ValueError(f"must be at most {MAX_KEY_LENGTH:,} characters, on one line")
    return hashlib.sha256(key.encode()).hexdigest()


_READERS: dict[str, Callable[[str], Any]] = dict.fromkeys(COLUMNS, str) | {
    "hash": lambda text: read_key_hash(text).hex(),
    "key": _hash_of_key,
    "tenant_id": str.lower,
    "external_id": read_id,
    "env": str.lower,
    "permissions": read_permissions,
    "metadata": read_json,
}


def _key(
    names: list[str],
    cells: list[str],
    readers: dict[str, Callable[[str], Any]],
    line: int,
    problems: Problems,
) -> dict[str, Any]:
    if any(cells[len(names) :]):
        problems.add(f"line {line}", "has more cells than the header; quote a cell that is a list")
        return {}
    key: dict[str, Any] = {}
    given = {n: cell for n, cell in zip(names, cells, strict=False) if not is_blank(cell)}
    for name in given.keys() & readers.keys():
        try:
            key[name] = readers[name](given[name])
        except ValueError as problem:
            problems.add(f"line {line}, {name}", str(problem))
    for pair in (("hash", "key"), ("tenant_id", "external_id")):
        if not given.keys() & set(pair):
            problems.add(f"line {line}", f"has no {' or '.join(n for n in pair if n in names)}")
    if "key" in key:
        key.setdefault("hash", key["key"])
        if key["hash"] not in (key.pop("key"), hashlib.sha512(given["key"].encode()).hexdigest()):
            problems.add(f"line {line}", "has a hash that is not its key's")
    return key


def _refuse_contradictions(found: list[tuple[int, dict[str, Any]]]) -> None:
    """Refuses rows that contradict each other. The server can't, as it sees one batch at a time."""
    by_hash: dict[str, tuple[int, Any]] = {}
    by_tenant: dict[str, tuple[int, str]] = {}
    with Problems() as problems:
        for line, key in found:
            facts = [key.get(n) for n in ("tenant_id", "external_id", "expires_at", "permissions")]
            facts.append(key.get("env", "live"))
            first, first_facts = by_hash.setdefault(key["hash"], (line, facts))
            if facts != first_facts:
                problem = f"has the key of line {first}, with another tenant, env, expiry or scope"
                problems.add(f"line {line}", problem)
            if "plan" in key and "external_id" in key:
                plan = key["plan"].casefold()
                first, first_plan = by_tenant.setdefault(key["external_id"], (line, plan))
                if plan != first_plan:
                    problems.add(f"line {line}", f"gives its tenant another plan than line {first}")


def _share_tenant_fields(keys: list[dict[str, Any]]) -> None:
    """Copies a tenant's name and plan to all of its rows, since it is created from the first."""
    for field in ("tenant_name", "plan"):
        values = {key.get("external_id"): key[field] for key in reversed(keys) if field in key}
        values.pop(None, None)
        for key in keys if values else ():
            if key.get("external_id") in values:
                key[field] = values[key["external_id"]]
