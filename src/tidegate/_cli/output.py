"""Prints tables for people, JSON for scripts and CSV for spreadsheets."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain, islice
from typing import Annotated, Any, Literal

import msgspec
import typer
from rich.cells import cell_len
from rich.console import Console
from rich.progress import Progress

from tidegate._core.csv_text import csv_text
from tidegate._core.errors import invalid
from tidegate._core.rates import rate_text

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
AsCsv = Annotated[bool, typer.Option("--csv", help="Print CSV.")]
Format = Literal["table", "json", "csv"]


def chosen_format(as_json: bool, as_csv: bool) -> Format:
    if as_json and as_csv:
        raise invalid("--csv", "can't go with --json")
    return "json" if as_json else "csv" if as_csv else "table"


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
    """Prints the rows. JSON has every field, and the table has only `columns`."""
    if as_json:
        show_json(list(rows))
    else:
        lines = [[_cell(row.get(column)) for column in columns] for row in rows]
        _show_lines([[column.upper() for column in columns], *lines])


def show_report(rows: Iterable[Mapping[str, Any]], columns: Sequence[str], form: Format) -> None:
    """Prints the rows in any format. CSV is written as they arrive, so it may be of any length."""
    if form != "csv":
        show_table(rows, columns, form == "json")
        return
    lines = ([row.get(column) for column in columns] for row in rows)
    first = list(islice(lines, 1))  # A refused query must not leave a header, like an empty report.
    for line in chain([columns], first, lines):
        sys.stdout.buffer.write(csv_text([line]).encode())
    sys.stdout.buffer.flush()


@contextmanager
def progress(
    what: str, total: int, at_once: int, doing: str = "Reading"
) -> Iterator[Callable[[int], None]]:
    """Shows a bar on a terminal's stderr, if there is more to do than is done `at_once`."""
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


def _is_limit_or_quota(fields: Mapping[str, Any]) -> bool:
    return "algorithm" in fields or fields.keys() >= {"limit", "period"}


def _limit_text(fields: Mapping[str, Any]) -> str:
    percentages = " and ".join(f"{each}%" for each in fields.get("notify", ()))
    return rate_text(fields) + (percentages and f", notifies at {percentages}")


def _cell(value: Any) -> str:
    if isinstance(value, list):
        are_limits = all(isinstance(item, dict) and _is_limit_or_quota(item) for item in value)
        if not are_limits:
            return ", ".join(map(_cell, value))
        return "; ".join(map(_limit_text, value)) or "none"
    if isinstance(value, dict):
        return ", ".join(f"{name}={_cell(item)}" for name, item in value.items()) or "-"
    if isinstance(value, bool):
        return "yes" if value else "no"
    text = "-" if value is None else str(value)
    return text if text.isprintable() else repr(text)
