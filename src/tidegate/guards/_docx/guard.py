"""The .docx guard, as its caller sees it."""

from typing import NotRequired, TypedDict

from tidegate._core.errors import TidegateError
from tidegate.guards._admission import slots
from tidegate.guards._bounds import DOCX_MEMORY_BYTES, DOCX_SECONDS, MAX_DOCX_BYTES
from tidegate.guards._children.pool import Overrun, Pool
from tidegate.guards._deadline import Deadline
from tidegate.guards._files import File, read_file

# Parsing in a thread would hold the GIL, and slow every other request that the caller serves.
_pool = Pool("tidegate.guards._docx.package", DOCX_MEMORY_BYTES)


class DocxResult(TypedDict):
    text: str
    entries: int
    leftOut: NotRequired[list[str]]


def check_docx(file: File) -> DocxResult:
    """Checks a Word document, and returns its `text` and the number of `entries` in its archive.

    If Word would show anything that the text doesn't, such as a chart, `leftOut` names it.

    `file` is bytes, a path or a binary file object. Raises DOCUMENT_NOT_DOCX,
    DOCUMENT_UNCOMPRESSED_TOO_LARGE, REQUEST_BODY_TOO_LARGE or GUARDS_BUSY.
    """
    with slots.acquire():
        data = read_file(file, MAX_DOCX_BYTES)
        try:
            [(text, entries, left_out)] = _pool.run(
                "read_document", (data,), Deadline(DOCX_SECONDS)
            )
        except Overrun:
            message = "The document takes too much time or memory to read."
            raise TidegateError("DOCUMENT_UNCOMPRESSED_TOO_LARGE", message) from None
    result: DocxResult = {"text": text, "entries": entries}
    if left_out:
        result["leftOut"] = left_out
    return result
