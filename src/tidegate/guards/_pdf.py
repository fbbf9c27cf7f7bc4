"""The PDF guard."""

from typing import TypedDict

from tidegate._core.errors import TidegateError
from tidegate.guards._admission import places
from tidegate.guards._bounds import MAX_PDF_BYTES
from tidegate.guards._clamd import scan, scanner_address
from tidegate.guards._files import File, read_file


class PdfResult(TypedDict):
    scanned: bool


def check_pdf(file: File, scanner: str | None = None) -> PdfResult:
    """Accept a PDF, after a virus scan if `scanner` is clamd's `tcp://` or `unix://` URL.

    `file` is bytes, a path or a binary file object. Raises PO_DOCUMENT_NOT_PDF,
    REQUEST_BODY_TOO_LARGE, PO_DOCUMENT_INFECTED, PO_DOCUMENT_SCAN_UNAVAILABLE or GUARDS_BUSY.
    """
    address = None if scanner is None else scanner_address(scanner)
    with places.take():
        data = read_file(file, MAX_PDF_BYTES)
        if not data.startswith(b"%PDF-"):
            cause = "it does not start with %PDF-" if data else "it is empty"
            raise TidegateError("PO_DOCUMENT_NOT_PDF", f"The file is not a PDF: {cause}.")
        if address is not None:
            scan(data, address)
    return {"scanned": address is not None}
