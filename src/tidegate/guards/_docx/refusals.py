"""Builds the errors with which a document is refused."""

from tidegate._core.errors import TidegateError

_MAX_NAME_SHOWN = 80


def not_docx(cause: str) -> TidegateError:
    return TidegateError("DOCUMENT_NOT_DOCX", f"The file is not a .docx document: {cause}.")


def too_large(cause: str, **details: int) -> TidegateError:
    message = f"The document is too large: {cause}."
    return TidegateError("DOCUMENT_UNCOMPRESSED_TOO_LARGE", message, details)


def shown(name: str) -> str:
    """Makes an entry's name, which the uploader chose, fit for a message or a log."""
    return repr(name[:_MAX_NAME_SHOWN])
