"""Finds the parts of a document that hold text, and reads them within the limits."""

import posixpath
from collections.abc import Iterator
from contextlib import suppress

from tidegate._core.bounds import MB
from tidegate._core.errors import TidegateError
from tidegate.guards._bounds import DOCX_CPU_MS, MAX_DOCX_INDEX_BYTES, MAX_DOCX_TEXT_BYTES
from tidegate.guards._children.serving import die_after
from tidegate.guards._docx.archive import Archive, part_name
from tidegate.guards._docx.formatting import Styles
from tidegate.guards._docx.markup import Attributes, elements
from tidegate.guards._docx.refusals import not_docx, shown, too_large
from tidegate.guards._docx.text import part_text

_CONTENT_TYPES = "[content_types].xml"
_OTHER_CONTENT = {
    "spreadsheetml": "it is a spreadsheet",
    "ms-excel": "it is a spreadsheet",
    "presentationml": "it is a presentation",
    "ms-powerpoint": "it is a presentation",
    "macroenabled": "it is a macro-enabled Word file",
    "template": "it is a Word template",
}
# Each kind of relationship that leads to text, and the root element of its part.
_BEFORE_THE_BODY = {"header": "hdr"}
_AFTER_THE_BODY = {"footnotes": "footnotes", "endnotes": "endnotes", "footer": "ftr"}


def read_document(data: bytes) -> Iterator[tuple[str, int, list[str]]]:
    """Yields the text, the number of entries and what was left out. It runs in a child."""
    die_after(DOCX_CPU_MS)
    archive = Archive(data)
    main = _main_part(archive)
    related = _relationships(archive, main)
    roots = _text_parts(main, related)
    # All is measured before any text is parsed, so that a refusal is cheaper than an acceptance.
    contents = {}
    room = MAX_DOCX_TEXT_BYTES
    for name in roots:
        if (chunks := archive.read(name, room)) is None:
            cause = f"its text expands to more than {MAX_DOCX_TEXT_BYTES // MB} MB"
            raise too_large(cause, maxBytes=MAX_DOCX_TEXT_BYTES)
        contents[name] = chunks
        room -= sum(map(len, chunks))
    left_out: set[str] = set()
    styles = _styles(archive, related.get("styles", []), left_out)
    archive.measure_the_rest()
    # Sections often repeat one header in several parts.
    texts = dict.fromkeys(
        (root, part_text(name, contents.pop(name), root, styles, left_out))
        for name, root in roots.items()
    )
    yield "\n".join(text for _, text in texts if text), archive.count, sorted(left_out)


def _styles(archive: Archive, names: list[str], left_out: set[str]) -> Styles:
    """Reads the styles. If they are too large or damaged, the text is read without them."""
    styles = Styles()
    if names and names[0] in archive:
        if (chunks := archive.read(names[0], MAX_DOCX_INDEX_BYTES)) is not None:
            with suppress(TidegateError):
                styles.read(names[0], chunks)
                return styles
        left_out.add("formatting from styles")
    return Styles()


def _text_parts(main: str, related: dict[str, list[str]]) -> dict[str, str]:
    """Returns each part with text, in reading order, and the root element that it must have."""
    before, after = (
        {name: root for kind, root in kinds.items() for name in related.get(kind, [])}
        for kinds in (_BEFORE_THE_BODY, _AFTER_THE_BODY)
    )
    return before | {main: "document"} | after


def _main_part(archive: Archive) -> str:
    found = _relationships(archive, "").get("officeDocument")
    if not found:
        if "mimetype" in archive and "content.xml" in archive:
            raise not_docx("it is an OpenDocument file, such as .odt or .ods")
        raise not_docx("it is a zip archive with no Word document in it")
    for override in _index(archive, _CONTENT_TYPES, "Override"):
        if part_name(override.get("PartName", "")) == found[0]:
            for mark, cause in _OTHER_CONTENT.items():
                if mark in override.get("ContentType", "").lower():
                    raise not_docx(cause)
    return found[0]


def _relationships(archive: Archive, source: str) -> dict[str, list[str]]:
    """Returns the parts that `source` points to, by the last word of their type.

    That word is the same in Word's Strict format and in its usual one.
    """
    folder, file = posixpath.split(source)
    related: dict[str, list[str]] = {}
    for link in _index(archive, posixpath.join(folder, "_rels", f"{file}.rels"), "Relationship"):
        if link.get("TargetMode") != "External":
            path = posixpath.normpath(posixpath.join("/", folder, link.get("Target", "")))
            related.setdefault(link.get("Type", "").rpartition("/")[2], []).append(part_name(path))
    return related


def _index(archive: Archive, name: str, element: str) -> list[Attributes]:
    if name not in archive:
        return []
    if (chunks := archive.read(name, MAX_DOCX_INDEX_BYTES)) is None:
        cause = f"{shown(name)} expands to more than {MAX_DOCX_INDEX_BYTES // MB} MB"
        raise too_large(cause, maxBytes=MAX_DOCX_INDEX_BYTES)
    return elements(name, chunks, element)
