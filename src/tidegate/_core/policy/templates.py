"""A route's method and path template, such as `POST /exports/{id}`."""

import hashlib
import re
from urllib.parse import unquote

from tidegate._core.policy.fields import advice

MAX_TEMPLATE_CHARACTERS = 500
ANY_METHOD = "*"
METHODS = ("GET", "POST", "PUT", "PATCH", "DELETE", "HEAD", "OPTIONS", "QUERY", "TRACE")

PARAMETER = re.compile(r"\{(\w+)(?::(\w+))?\}")
_CONVERTERS = {"str": "", "string": "", "slug": ""} | {
    kind: f":{kind}" for kind in ("int", "float", "uuid", "path")
}
_ANGLED = re.compile(r"<(?:(\w+):)?(\w+)>")
_COLON = re.compile(r"(?<=/):(\w+)(?=/|\Z)")
_LONGEST_SLUG = 34


def parse_route_key(text: str) -> tuple[str, str]:
    """The method and template, each in its one spelling. Raises ValueError with the cause."""
    if len(text) > MAX_TEMPLATE_CHARACTERS:
        raise ValueError(f"has more than {MAX_TEMPLATE_CHARACTERS} characters")
    method, slash, path = " ".join(text.split()).partition("/")
    method = method.strip().upper() or ANY_METHOD
    if not slash or not text.replace("\t", " ").replace("\xa0", " ").isprintable():
        raise ValueError("must be a method and a path, such as 'POST /exports/{id}'")
    if method != ANY_METHOD and method not in METHODS:
        raise ValueError(f"has the unknown method {method!r}; {advice(method, METHODS)}")
    return method, _parse_template(slash + path)


def route_name(method: str, template: str) -> str:
    """The stem of a route's limit ids. The digest parts templates with one slug. Stored format."""
    words = ("any" if method == ANY_METHOD else method) + PARAMETER.sub(r" \1 ", template)
    slug = "-".join(re.findall("[a-z0-9]+", words.lower()))[:_LONGEST_SLUG].rstrip("-")
    return f"{slug}-{hashlib.sha256(f'{method} {template}'.encode()).hexdigest()[:8]}"


def shape(template: str) -> str:
    """What is left without parameter names. Two templates of one shape match the same paths."""
    return PARAMETER.sub(lambda match: f"{{{match[2] or ''}}}", template).rstrip("/")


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
        raise ValueError(f"has the unknown type {converter!r}; {advice(converter, _CONVERTERS)}")
    return f"{{{match[1]}{_CONVERTERS[converter]}}}"
