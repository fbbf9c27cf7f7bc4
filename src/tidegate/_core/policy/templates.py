"""Reads a route's method and path template, such as `POST /exports/{id}`."""

import hashlib
import re
from urllib.parse import unquote

from tidegate._core.policy.fields import advice
from tidegate._core.typos import intended_word

MAX_TEMPLATE_CHARACTERS = 500
ANY_METHOD = "*"
METHODS = ("GET", "POST", "PUT", "PATCH", "DELETE", "HEAD", "OPTIONS", "QUERY", "TRACE")
_FOR_ANY_METHOD = (ANY_METHOD, "ANY", "ALL")
_METHOD = f"(?:{'|'.join(METHODS)})"
_METHODS_WITH_SLASHES = re.compile(rf"(?i)\A{_METHOD}(?:/{_METHOD})+(?= /)")

PARAMETER = re.compile(r"\{(\w+)(?::(\w+))?\}")
_CONVERTERS = {"str": "", "string": "", "slug": ""} | {
    kind: f":{kind}" for kind in ("int", "float", "uuid", "path")
}
_ANGLED = re.compile(r"<(?:(\w+):)?(\w+)>")
_COLON = re.compile(r"(?<=/):(\w+)(?=/|\Z)")
_LONGEST_SLUG = 34


def parse_policy_route(text: str) -> tuple[tuple[str, ...], str]:
    """Returns the methods and the template of a route such as `GET,POST /login`.

    Each is in its one spelling. Raises ValueError with the cause.
    """
    if len(text) > MAX_TEMPLATE_CHARACTERS:
        raise ValueError(f"has more than {MAX_TEMPLATE_CHARACTERS} characters")
    spaced = " ".join(text.split())
    spaced = _METHODS_WITH_SLASHES.sub(lambda found: found[0].replace("/", ","), spaced)
    start, slash, path = spaced.partition("/")
    if not slash or not text.replace("\t", " ").replace("\xa0", " ").isprintable():
        raise ValueError("must be a method and a path, such as 'POST /exports/{id}'")
    return _parse_methods(start), _parse_template(slash + path)


def parse_route_key(text: str) -> tuple[str, str]:
    """Does the same for a route that has one method."""
    (method,), template = parse_policy_route(text)
    return method, template


def route_name(method: str, template: str) -> str:
    """Returns the start of the ids of a route's limits. It is a stored format.

    It ends in a digest, which tells apart templates that have the same words.
    """
    words = ("any" if method == ANY_METHOD else method) + PARAMETER.sub(r" \1 ", template)
    slug = "-".join(re.findall("[a-z0-9]+", words.lower()))[:_LONGEST_SLUG].rstrip("-")
    return f"{slug}-{hashlib.sha256(f'{method} {template}'.encode()).hexdigest()[:8]}"


def shape(template: str) -> str:
    """Returns a template without its parameters' names. Two of one shape match the same paths."""
    return PARAMETER.sub(lambda match: f"{{{match[2] or ''}}}", template).rstrip("/")


def _parse_methods(text: str) -> tuple[str, ...]:
    """Reads what stands before a route's first slash."""
    if re.search(r"(?i)https?:\Z", text):
        raise ValueError("must have only the URL's path, with no scheme or host")
    if "^" in text:
        raise ValueError("is not read as a regular expression; write a path, such as /items/{id}")
    methods = re.findall(r"[^\s,|]+", text.upper())
    for method in methods:
        if method in (*METHODS, *_FOR_ANY_METHOD):
            continue
        if text.upper().endswith(method) and not intended_word(method, METHODS):
            raise ValueError("must have a path that starts with a slash, as in 'GET /items'")
        raise ValueError(f"has the unknown method {method!r}; {advice(method, METHODS)}")
    if not methods or set(methods) & set(_FOR_ANY_METHOD):
        return (ANY_METHOD,)
    return tuple(method for method in METHODS if method in methods)


def _parse_template(path: str) -> str:
    # Flask and Django write <int:id>; Express and Rails write :id and a final *.
    path = _ANGLED.sub(lambda match: f"{{{match[2]}:{match[1] or 'str'}}}", path)
    path = _COLON.sub(r"{\1}", re.sub(r"/\*{1,2}\Z", "/{rest:path}", path))
    if stray := re.search(r"[{}<>*?#]", PARAMETER.sub("", path)):
        raise ValueError(
            f"has a stray {stray[0]!r}; write a path with no query, {{name}} for one segment "
            "and {name:path} for several"
        )
    path = PARAMETER.sub(_spell_parameter, re.sub("//+", "/", path))
    if path.count(":path}") > 1:
        raise ValueError("may have only one {name:path}")
    # Decoding must not make syntax, or the template would not read back as itself.
    decoded = re.sub("(?:%[89a-fA-F][0-9a-fA-F])+|%20(?=[^%])", lambda m: unquote(m[0]), path)
    if re.search("%[0-9a-fA-F]{2}", decoded) or not decoded.isprintable():
        raise ValueError("must be written without percent-encoding")
    return " ".join(decoded.split())


def _spell_parameter(match: re.Match[str]) -> str:
    converter = (match[2] or "str").lower()
    if converter not in _CONVERTERS:
        raise ValueError(f"has the unknown type {converter!r}; use {', '.join(_CONVERTERS)}")
    return f"{{{match[1]}{_CONVERTERS[converter]}}}"
