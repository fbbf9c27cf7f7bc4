"""The manual's pages, and the fenced blocks in them."""

import re
import textwrap
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]

_FENCED = re.compile(r"^ *(```+|~~~+) *(\w*).*?\n(.*?)^ *\1", re.MULTILINE | re.DOTALL)


class Block(NamedTuple):
    page: str
    language: str
    text: str


BLOCKS = [
    Block(page.name, language, textwrap.dedent(text))
    for page in PAGES
    for _, language, text in _FENCED.findall(page.read_text())
]


def block(page, phrase):
    found = [each for each in BLOCKS if each.page == page and phrase in each.text]
    assert len(found) == 1, f"{page} has {len(found)} blocks with {phrase!r}"
    return found[0]


def filled(text, real):
    """`text` with the placeholders and addresses in `real` replaced, so that it stays local."""
    text = re.sub("|".join(map(re.escape, real)), lambda found: str(real[found[0]]), text)
    elsewhere = re.search(r"://(?!(\w+@)?127\.0\.0\.1:\d{5}|[/\"'])", text)
    assert not elsewhere, f"Not the test's: {text}"
    return text
