"""The formatting that changes how text reads, whether it is set on a run or comes from a style."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple, Self

from tidegate.guards._bounds import MAX_XML_DEPTH
from tidegate.guards._docx.markup import Attributes, is_on, new_parser, parse, too_deep
from tidegate.guards._docx.symbols import as_drawn, is_symbol_font

Properties = dict[str, str | bool]

# If a paragraph's style and a character style both turn one of these on, they cancel out.
_TOGGLES = ("vanish", "caps", "strike")
_SWITCHES = (*_TOGGLES, "dstrike")
RUN_PROPERTIES = (*_SWITCHES, "rFonts", "vertAlign", "position", "lang", "rStyle")

_CACHED_FORMATS = 1_024
_SCRIPTS = {
    "superscript": str.maketrans("0123456789+-−–=()", "⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻⁻⁻⁼⁽⁾"),
    "subscript": str.maketrans("0123456789+-−–=()", "₀₁₂₃₄₅₆₇₈₉₊₋₋₋₌₍₎"),
}
_ORDINAL_ENDINGS = ("st", "nd", "rd", "th")
_LETTER = re.compile(r"[^\W\d_]")
_BY_FONT = re.compile(r"([\x00-\x7f]+)|[^\x00-\x7f]+")
# In capitals, 5 µg would read as 5 MG, and ß would become two letters.
_HAS_A_CAPITAL = re.compile("[^µß]+")
_DOTTED_I_LANGUAGES = ("tr", "az")


def set_property(properties: Properties, name: str, attributes: Attributes, w: str) -> None:
    """Records one of RUN_PROPERTIES. `w` is the prefix of Word's names, which is its namespace."""
    value = attributes.get(w + "val")
    if name in _SWITCHES:
        properties[name] = is_on(value)
    elif name == "rFonts":
        for slot in ("ascii", "hAnsi"):
            if f"{w}{slot}Theme" in attributes:
                properties[slot] = ""
            elif (font := attributes.get(w + slot)) is not None:
                properties[slot] = font
    elif value is not None:
        properties[name] = value


class Format(NamedTuple):
    """Says how a run's text differs on the page from the characters that are stored."""

    is_hidden: bool = False
    is_capitals: bool = False
    has_dotted_i: bool = False
    is_struck: bool = False
    is_shifted: bool = False
    script: str = ""
    # The symbol fonts for ASCII characters and for the others, or "" for an ordinary font.
    ascii_font: str = ""
    other_font: str = ""

    @classmethod
    def of(cls, properties: Properties) -> Self:
        fonts = (str(properties.get(slot, "")) for slot in ("ascii", "hAnsi"))
        ascii_font, other_font = (font if is_symbol_font(font) else "" for font in fonts)
        script, is_capitals = str(properties.get("vertAlign")), bool(properties.get("caps"))
        language = str(properties.get("lang")).partition("-")[0]
        return cls(
            is_hidden=bool(properties.get("vanish")),
            is_capitals=is_capitals,
            has_dotted_i=is_capitals and language in _DOTTED_I_LANGUAGES,
            is_struck=bool(properties.get("strike") or properties.get("dstrike")),
            is_shifted=bool(re.search("[1-9]", str(properties.get("position")))),
            script=script if script in _SCRIPTS else "",
            ascii_font=ascii_font,
            other_font=other_font,
        )

    def apply(self, text: str, left_out: set[str]) -> str:
        """Returns `text` as it reads, and adds to `left_out` what plain text can't show."""
        if self.ascii_font or self.other_font:
            text = _BY_FONT.sub(self._in_its_font, text)
        elif self.is_capitals:
            dotted = text.replace("i", "İ") if self.has_dotted_i else text
            text = _HAS_A_CAPITAL.sub(lambda letters: letters[0].upper(), dotted)
        if self.is_struck and text.strip():
            left_out.add("strikethrough")
        if self.is_shifted and text.strip():
            left_out.add("raised or lowered text")
        if self.script and not _LETTER.search(text):
            return text.translate(_SCRIPTS[self.script])
        if self.script and text.strip().lower() not in _ORDINAL_ENDINGS:
            left_out.add(f"{self.script} on letters")
        return text

    def _in_its_font(self, found: re.Match[str]) -> str:
        font = self.ascii_font if found[1] else self.other_font
        return as_drawn(found[0], font) if font else found[0]


PLAIN = Format()


class Styles:
    """Holds a document's styles and defaults, with only the properties that matter to its text."""

    def __init__(self) -> None:
        self._defaults: Properties = {}
        self._styles: dict[str, Properties] = {}
        self._default_paragraph_style = ""
        self.format = lru_cache(_CACHED_FORMATS)(self._format)
        self.properties = lru_cache(_CACHED_FORMATS)(self._properties)

    def read(self, part: str, chunks: Iterable[bytes]) -> None:
        """Reads the styles part. Raises TidegateError if its XML is not acceptable."""
        path: list[str] = []
        current = self._defaults

        def start(name: str, attributes: Attributes) -> None:
            nonlocal current
            namespace, _, local = name.rpartition(" ")
            w = f"{namespace} "
            path.append(local)
            if len(path) > MAX_XML_DEPTH:
                raise too_deep()
            if local == "docDefaults":
                current = self._defaults
            elif local == "style":
                style_id = attributes.get(w + "styleId", "")
                current = self._styles[style_id] = {}
                is_default = is_on(attributes.get(w + "default", "0"))
                if is_default and attributes.get(w + "type", "paragraph") == "paragraph":
                    self._default_paragraph_style = style_id
            elif "rPrChange" in path or "pPrChange" in path:
                return
            elif local in ("basedOn", "numId"):
                current[local] = attributes.get(w + "val", "")
            elif local in RUN_PROPERTIES and path[-2:-1] == ["rPr"]:
                set_property(current, local, attributes, w)

        parser = new_parser()
        parser.StartElementHandler, parser.EndElementHandler = start, lambda _: path.pop()
        parse(parser, part, chunks)

    def paragraph_style(self, style_id: str | None) -> str:
        """Returns the style that applies to a paragraph which names this one, or none."""
        return style_id if style_id and style_id in self._styles else self._default_paragraph_style

    def _format(self, paragraph_style: str, own: tuple[tuple[str, str | bool], ...]) -> Format:
        """Returns a run's format from its paragraph's style and its own properties."""
        direct = dict(own)
        of_paragraph = self.properties(paragraph_style)
        of_run = self.properties(str(direct["rStyle"])) if "rStyle" in direct else {}
        toggles: Properties = {
            name: bool(of_paragraph.get(name)) != bool(of_run.get(name))
            for name in _TOGGLES
            if name in of_paragraph or name in of_run
        }
        found = Format.of(self._defaults | of_paragraph | of_run | toggles | direct)
        return PLAIN if found == PLAIN else found

    def _properties(self, style_id: str) -> Properties:
        """Returns a style's properties, with those of the styles that it is based on."""
        chain: dict[str, Properties] = {}
        while style_id in self._styles and style_id not in chain:
            chain[style_id] = self._styles[style_id]
            style_id = str(chain[style_id].get("basedOn"))
        return {name: value for style in reversed(chain.values()) for name, value in style.items()}
