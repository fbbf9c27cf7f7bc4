"""Writes CSV in which a spreadsheet takes no text for a formula."""

import csv
import io
import re
from collections.abc import Iterable
from datetime import datetime

import msgspec

# Some spreadsheets start a new cell at a semicolon.
_FORMULA_START = re.compile(r'(^|;)(?=[\s"]*[-=+@\uff0d\uff1d\uff0b\uff20])')


def csv_text(rows: Iterable[Iterable[object]]) -> str:
    """Returns the rows as lines. None is an empty cell, and a list or a mapping is JSON."""
    text = io.StringIO()
    csv.writer(text).writerows(map(_cell, row) for row in rows)
    return text.getvalue()


def _cell(value: object) -> object:
    if isinstance(value, datetime):
        return msgspec.to_builtins(value)
    if isinstance(value, bool | list | dict):
        value = msgspec.json.encode(value, order="sorted").decode()
    # After an apostrophe, a spreadsheet shows text that it would otherwise run.
    return _FORMULA_START.sub(r"\1'", value) if isinstance(value, str) else value
