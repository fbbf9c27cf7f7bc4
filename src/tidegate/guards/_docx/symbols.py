"""Turns the characters of symbol fonts into Unicode.

Such a font draws its own sign for each code, so that `m` in the Symbol font is a Greek mu. Word
stores the code as it is, or with 0xF000 added, which puts it in Unicode's private use area.
"""

import re
from contextlib import suppress
from functools import cache

PRIVATE_USE = re.compile("[\ue000-\uf8ff]")

_PRIVATE_OFFSET = 0xF000
_CODES = range(0x21, 0x100)
_SYMBOL_FONT = re.compile(
    r"symbol(mt| mt)?|wingdings.*|webdings|(itc )?zapf ?dingbats|monotype sorts|mt extra|marlett"
    r"|ms outlook|ms reference specialty|bookshelf symbol.*|euclid (symbol|extra|math.*)|wp .*"
)
# Each font's signs, as runs of consecutive codes under the first of them. The Symbol font lacks
# only the pieces of tall brackets. The others have their boxes, ticks, arrows and bullets.
_SIGNS = {
    "symbol": {
        0x21: "!∀#∃%&∋()∗+,−./0123456789:;<=>?",
        0x40: "≅ΑΒΧΔΕΦΓΗΙϑΚΛΜΝΟΠΘΡΣΤΥςΩΞΨΖ[∴]⊥_",
        0x61: "αβχδεφγηιϕκλμνοπθρστυϖωξψζ{|}∼",
        0xA0: "€ϒ′≤⁄∞ƒ♣♦♥♠↔←↑→↓°±″≥×∝∂•÷≠≡≈…⏐⎯↵",
        0xC0: "ℵℑℜ℘⊗⊕∅∩∪⊃⊇⊄⊂⊆∈∉∠∇®©™∏√⋅¬∧∨⇔⇐⇑⇒⇓",
        0xE0: "◊⟨®©™∑",
        0xF1: "⟩∫",
    },
    "wingdings": {
        0x21: "✏✂",
        0x28: "☎✆✉",
        0x4A: "☺😐☹",
        0x6C: "●❍■□",
        0x71: "❑❒",
        0x75: "◆❖",
        0x78: "☒",
        0x80: "⓪①②③④⑤⑥⑦⑧⑨⑩⓿❶❷❸❹❺❻❼❽❾❿",
        0x9E: "·•",
        0xA1: "○",
        0xA7: "▪☐",
        0xAB: "★",
        0xD8: "➢",
        0xDF: "←→↑↓",
        0xE7: "⬅➡⬆⬇",
        0xEF: "⇦⇨⇧⇩⬄",
        0xFB: "✗✓☒☑",
    },
    "wingdings 2": {0x4F: "✗✓☒☑☒☒", 0xA2: "■☐"},
    "webdings": {0x61: "✓", 0x63: "☐"},
}


def is_symbol_font(font: str) -> bool:
    return _SYMBOL_FONT.fullmatch(font.lower()) is not None


def as_drawn(text: str, font: str) -> str:
    """Returns the signs that a symbol font draws for `text`.

    A sign that is not known here becomes its private use code, so that it can't pass for a letter.
    """
    name = "symbol" if font.lower().startswith("symbol") else font.lower()
    return text.translate(_table(name if name in _SIGNS else ""))


def inserted_symbol(code: int, font: str) -> str:
    """Returns the character of Insert Symbol or of a SYMBOL field, or "" if there is none."""
    with suppress(ValueError, OverflowError):
        if code >= ord(" ") and (character := chr(code)).encode():
            return as_drawn(character, font) if is_symbol_font(font) else character
    return ""


@cache
def _table(font: str) -> dict[int, str]:
    signs = {code: chr(_PRIVATE_OFFSET + code) for code in _CODES} | {ord(" "): " "}
    for first, run in _SIGNS.get(font, {}).items():
        signs.update(enumerate(run, first))
    # Word takes the codes from 0x80 to 0x9F from Windows-1252, where they are such signs as `•`.
    windows = {ord(bytes([code]).decode("cp1252", "replace")): code for code in range(0x80, 0xA0)}
    windows.pop(0xFFFD)
    return (
        signs
        | {_PRIVATE_OFFSET + code: sign for code, sign in signs.items()}
        | {character: signs[code] for character, code in windows.items()}
    )
