"""Works out what Word shows for a field that stores no result, such as a form's check box."""

import re

from tidegate.guards._docx.markup import is_on
from tidegate.guards._docx.symbols import inserted_symbol

FORM_SETTINGS = ("checkBox", "checked", "default", "result", "listEntry")
NO_RESULT = "fields with no stored result"

# These mark index entries or set values, and show nothing.
_INVISIBLE = frozenset(
    [
        "XE",
        "TC",
        "TA",
        "RD",
        "SET",
        "ASK",
        "PRIVATE",
        "ADDIN",
        "ADVANCE",
        "NEXT",
        "NEXTIF",
        "SKIPIF",
    ]
)
# For these, an empty result is what Word shows.
_MAY_BE_EMPTY = frozenset(
    ["FORMTEXT", "IF", "MERGEFIELD", "HYPERLINK", "REF", "DOCPROPERTY", "DOCVARIABLE"]
)
_BUTTON = re.compile(r"(?is)\s*(?:MACRO|GOTO)BUTTON\s+\S+\s?(.*)")
_SYMBOL = re.compile(r"(?ai)\s*SYMBOL\s+(?:0x([0-9a-f]{1,6})|(\d{1,7}))\b")
_FONT_SWITCH = re.compile(r'(?i)\\f\s*(?:"([^"]*)"|(\S+))')


class Field:
    """Collects the instruction and the form settings of a field that is open."""

    def __init__(self, font: str) -> None:
        self.instruction: list[str] = []
        self.result_start: int | None = None
        """The size of the story where the result begins, if the field has one."""
        self._font = font
        self._settings: dict[str, str | None] = {}
        self._choices: list[str] = []

    def set(self, name: str, value: str | None) -> None:
        """Records one of FORM_SETTINGS."""
        if name == "listEntry":
            self._choices.append(value or "")
        else:
            self._settings[name] = value

    def text(self) -> str | None:
        """Returns what Word shows in place of an empty result, or None if that is not known."""
        settings, instruction = self._settings, "".join(self.instruction)
        kind = "".join(instruction.split(maxsplit=1)[:1]).upper()
        if "checkBox" in settings or kind == "FORMCHECKBOX":
            return "☒" if is_on(settings.get("checked", settings.get("default", "0"))) else "☐"
        if self._choices:
            chosen = settings.get("result") or settings.get("default") or "0"
            return {str(index): text for index, text in enumerate(self._choices)}.get(chosen)
        if button := _BUTTON.match(instruction):
            return button[1].strip()
        if symbol := _SYMBOL.match(instruction):
            code = int(symbol[1], 16) if symbol[1] else int(symbol[2])
            switch = _FONT_SWITCH.search(instruction)
            font = (switch[1] or switch[2] or "") if switch else self._font
            if 0x80 <= code < 0xA0 and "\\u" not in instruction:
                code = ord(bytes([code]).decode("cp1252", "replace"))
            return inserted_symbol(code, font) or None
        is_empty = kind in _MAY_BE_EMPTY and self.result_start is not None
        return "" if is_empty or kind in _INVISIBLE else None
