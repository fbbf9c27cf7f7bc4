"""Reads a policy file, in TOML or JSON, into plain data."""

import json
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tidegate._core.bounds import MB
from tidegate._core.errors import TidegateError, invalid
from tidegate._core.json_input import check_nesting, parse_json
from tidegate._core.policy.fields import shown
from tidegate._core.policy.syntax_errors import json_cause, toml_cause

if TYPE_CHECKING:
    from _typeshed import StrPath

MAX_POLICY_BYTES = 1 * MB
# tomllib takes quadratic time and memory over the parts of a dotted key.
_MOST_DOTS_IN_A_LINE = 128


@contextmanager
def policy_file(path: "StrPath") -> Iterator[bytes]:
    """Yields the file's bytes, for `parse_file`. An error in the block gets the file's name."""
    try:
        with Path(path).open("rb") as file:
            data = file.read(MAX_POLICY_BYTES + 1)
    except OSError as problem:
        raise invalid("policy", f"can't read {path}: {problem.strerror}") from None
    try:
        yield data
    except TidegateError as error:
        raise TidegateError(error.code, f"{path}: {error.message}", error.details) from None


def parse_file(data: bytes) -> Any:
    """Parses TOML or JSON. No TOML starts with a brace, so the file needs no name to tell which."""
    if len(data) > MAX_POLICY_BYTES:
        raise invalid("policy", f"is larger than {MAX_POLICY_BYTES // MB} MB")
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as problem:
        raise invalid("policy", f"is not UTF-8 (byte {problem.start}); save it as UTF-8") from None
    if not text.strip():  # More likely a failed write than a wish to drop every plan and route.
        raise invalid("policy", "is empty; for the default limits alone, write [default]")
    if text.lstrip().startswith("{"):
        return _parse_json(data, text)
    for number, line in enumerate(text.split("\n"), 1):
        if line.count(".") > _MOST_DOTS_IN_A_LINE and not line.lstrip().startswith("#"):
            raise invalid("policy", f"has more than {_MOST_DOTS_IN_A_LINE} dots in line {number}")
    try:
        return tomllib.loads(text)
    except ValueError as problem:
        cause = toml_cause(text, str(problem))
        raise invalid("policy", f"is not valid TOML: {problem}{cause}") from None
    except RecursionError:
        raise invalid("policy", "is nested too deeply") from None


def _parse_json(data: bytes, text: str) -> Any:
    check_nesting(data, "policy")
    try:  # This parser can see a repeated key, and gives a line and a column for an error.
        json.loads(
            text, object_pairs_hook=_refuse_repeats, parse_int=str, parse_constant=_refuse_constant
        )
    except json.JSONDecodeError as problem:
        message = f"{problem.msg} (at line {problem.lineno}, column {problem.colno})"
        cause = json_cause(text, problem.pos)
        raise invalid("policy", f"is not valid JSON: {message}{cause}") from None
    return parse_json(data, "policy")


def _refuse_constant(name: str) -> None:
    raise invalid("policy", f"is not valid JSON: it has {name}, which is not a JSON number")


def _refuse_repeats(pairs: list[tuple[str, Any]]) -> None:
    """Refuses a repeated key, as TOML does. Otherwise a limit would silently be replaced."""
    seen = set()
    for name, _ in pairs:
        if name in seen:
            raise invalid("policy", f"has the key {shown(name)!r} twice in one object")
        seen.add(name)
