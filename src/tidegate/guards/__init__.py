"""Guards for uploads and for patterns that customers write.

Each call blocks its thread. On an event loop, use `await asyncio.to_thread(check_docx, file)`.
"""

from tidegate.guards._docx.guard import check_docx
from tidegate.guards._patterns.guard import check_pattern, match_values
from tidegate.guards._pdf import check_pdf

__all__ = ["check_docx", "check_pattern", "check_pdf", "match_values"]
