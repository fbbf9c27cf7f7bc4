"""Streams the XML of an upload. No tree is built, and no DTD or entity is accepted."""

from collections.abc import Iterable
from xml.parsers import expat

from tidegate._core.errors import TidegateError
from tidegate.guards._bounds import MAX_XML_DEPTH, MAX_XML_NAMESPACE_LENGTH
from tidegate.guards._docx.refusals import not_docx, shown

Attributes = dict[str, str]

_OUT_OF_MEMORY = expat.errors.codes[expat.errors.XML_ERROR_NO_MEMORY]


def new_parser() -> expat.XMLParserType:
    """Returns a parser that reports each name as its namespace, a space and its local name."""
    parser = expat.ParserCreate(namespace_separator=" ")
    parser.buffer_text = True
    parser.StartDoctypeDeclHandler = _refuse_doctype
    parser.StartNamespaceDeclHandler = _check_namespace
    return parser


def parse(parser: expat.XMLParserType, part: str, chunks: Iterable[bytes]) -> None:
    try:
        for chunk in chunks:
            parser.Parse(chunk, False)
        parser.Parse(b"", True)
    except (expat.ExpatError, LookupError, ValueError) as problem:
        if parser.ErrorCode == _OUT_OF_MEMORY:
            raise MemoryError from None
        cause = expat.ErrorString(parser.ErrorCode)
        raise not_docx(f"{shown(part)} is not valid XML ({cause})") from problem


def elements(part: str, chunks: Iterable[bytes], local_name: str) -> list[Attributes]:
    """Returns the attributes of each element with that name."""
    found: list[Attributes] = []
    depth = 0

    def start(name: str, attributes: Attributes) -> None:
        nonlocal depth
        depth += 1
        if depth > MAX_XML_DEPTH:
            raise too_deep()
        if name.rpartition(" ")[2] == local_name:
            found.append(attributes)

    def end(_name: str) -> None:
        nonlocal depth
        depth -= 1

    parser = new_parser()
    parser.StartElementHandler, parser.EndElementHandler = start, end
    parse(parser, part, chunks)
    return found


def is_on(value: str | None) -> bool:
    """Reads the value of an on/off element, which is on if it has none."""
    return value not in ("0", "false", "off")


def too_deep() -> TidegateError:
    return not_docx(f"its XML is nested more than {MAX_XML_DEPTH} levels deep")


def _refuse_doctype(*_declaration: object) -> None:
    raise not_docx("its XML has a DOCTYPE, which Word does not allow")


def _check_namespace(_prefix: str | None, name: str | None) -> None:
    # It is copied into each element's name, so its length multiplies the work.
    if name and len(name) > MAX_XML_NAMESPACE_LENGTH:
        raise not_docx(f"an XML namespace is longer than {MAX_XML_NAMESPACE_LENGTH} characters")
