"""Tables for people, JSON for scripts."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Annotated, Any

import msgspec
import typer
from rich.cells import cell_len
from rich.console import Console
from rich.progress import Progress

from tidegate._core.rates import rates_text

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def show_json(value: Any) -> None:
    print(msgspec.json.encode(value).decode())


def warn(warnings: Iterable[str]) -> None:
    """Prints warnings to stderr, so that they don't disturb a script that reads the output."""
    for warning in warnings:
        typer.echo(f"Warning: {warning}", err=True)


def show_record(record: Mapping[str, Any], as_json: bool) -> None:
    if as_json:
        show_json(record)
    else:
        _show_lines([[name, _cell(value)] for name, value in record.items()])


def show_table(rows: Iterable[Mapping[str, Any]], columns: Sequence[str], as_json: bool) -> None:
    """JSON has every field, and the table only `columns`."""
    if as_json:
        show_json(list(rows))
    else:
        lines = [[_cell(row.get(column)) for column in columns] for row in rows]
        _show_lines([[column.upper() for column in columns], *lines])


@contextmanager
def progress(
    what: str, total: int, at_once: int, doing: str = "Reading"
) -> Iterator[Callable[[int], None]]:
    """A bar on a terminal's stderr, if there is more to do than is done `at_once`."""
    console = Console(stderr=True)
    hidden = total <= at_once or not console.is_terminal
    with Progress(console=console, transient=True, disable=hidden, redirect_stdout=False) as bar:
        yield partial(bar.advance, bar.add_task(f"{doing} {what}", total=total))


def _show_lines(lines: Sequence[Sequence[str]]) -> None:
    # No wrapping and no borders, so that a key can be copied whole.
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = (text + " " * (w - cell_len(text)) for text, w in zip(line, widths, strict=True))
        print("  ".join(cells).rstrip())


def _cell(value: Any) -> str:
    if isinstance(value, list):
        are_limits = all(isinstance(item, dict) and "algorithm" in item for item in value)
        return rates_text(value) if are_limits else ", ".join(map(_cell, value))
    if isinstance(value, dict):
        return ", ".join(f"{name}={_cell(item)}" for name, item in value.items()) or "-"
    if isinstance(value, bool):
        return "yes" if value else "no"
    text = "-" if value is None else str(value)
    return text if text.isprintable() else repr(text)
