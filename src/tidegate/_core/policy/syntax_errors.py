"""Says what is wrong with the line at which a policy's TOML or JSON parser stopped."""

import re
import unicodedata

_FENCE = re.compile(r"(?m)^[ \t]*(```|~~~)")
_CURLY_QUOTES = "\u201c\u201d\u201e\u2018\u2019\u00ab\u00bb"
_LONGEST_LINE = 1_000
# Each pattern is matched from the start of the line.
_TOML_MISTAKES = (
    (r"\s*\[routes\.[^\"']", 'a route needs quotes, as in [routes."POST /login"]'),
    (r"\s*\[plans\.[^\"'\]]*\w [^\]]*\w", 'a name with a space needs quotes, as in [plans."a b"]'),
    (r"\s*(//|;)", "a comment starts with #"),
    (r"\s*(---|[\w\"-]+\s*:)", "a field is written as name = value, with no colon"),
    (r"[^\"'#]*=[\s\[]*\d[\d,_ ]*[a-z ]*(/|\bper\b)", 'a rate needs quotes, as in "100/minute"'),
    (r"[^\"'#]*=\s*(True|False|TRUE|FALSE|yes|no|on|off)\b", "a switch is true or false"),
    (r"[^\"'#]*=\s*\d+,\d", "a number has no commas"),
    (r"[^\"'#]*=\s*(?!true|false)[A-Za-z]", "text needs quotes"),
)
_JSON_MISTAKES = (
    (r"\s*(//|/\*|#)", "JSON has no comments"),
    (r"\s*'", "JSON needs double quotes"),
    (r"\s*(True|False|None)\b", "JSON writes true, false and null"),
)


def toml_cause(text: str, message: str) -> str:
    """Returns words to add to tomllib's message, or "" if it says all that is known."""
    lines = text.replace("\r\n", "\n").split("\n")
    if place := re.search(r"line (\d+), column (\d+)\)\Z", message):
        line, column = lines[int(place[1]) - 1], int(place[2]) - 1
    else:
        line, column = lines[-1], len(lines[-1])
    code = (each.lstrip() for each in lines)
    if next((each for each in code if each and each[0] not in "#/*"), "").startswith("{"):
        return "; if it is JSON, remove the comment at its top"
    mistakes = (cause for shape, cause in _TOML_MISTAKES if re.match(shape, line[:_LONGEST_LINE]))
    return _pasted(text, line, column) or next((f"; {cause}" for cause in mistakes), "")


def json_cause(text: str, offset: int) -> str:
    """Returns words to add to the message of a JSON parser that stopped at this offset."""
    start = text.rfind("\n", 0, offset) + 1
    line, rest = text[start:].partition("\n")[0].rstrip("\r"), text[offset : offset + _LONGEST_LINE]
    if cause := _pasted(text, line, offset - start):
        return cause
    before, after = text[:offset].rstrip()[-1:], rest.removeprefix(",").lstrip()[:1]
    if after in ("]", "}") and "," in (before, rest[:1]):
        return f"; JSON allows no comma before {after}"
    return next((f"; {cause}" for shape, cause in _JSON_MISTAKES if re.match(shape, rest)), "")


def _pasted(text: str, line: str, column: int) -> str:
    """Names what a chat, a web page or a word processor adds to text that is copied from it."""
    found = line[column : column + 1]
    if found == "\r":
        return f", where a line ends in only the invisible character {found!a}"
    if not found.isprintable() and found != "\t":
        name = unicodedata.name(found, "").lower()
        return f", where it has {f'a {name}, ' if name else ''}the invisible character {found!a}"
    if fence := _FENCE.search(text):
        number = text.count("\n", 0, fence.start()) + 1
        return f"; line {number} is a Markdown fence, so keep only what is between the fences"
    if quote := next((each for each in line.partition("#")[0] if each in _CURLY_QUOTES), None):
        return f'; that line has the curly quote {quote}, where it needs a straight "'
    return ""
