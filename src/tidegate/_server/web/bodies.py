"""Request bodies, counted as they stream."""

from starlette.requests import Request

from tidegate._core.bounds import MAX_JSON_BYTES
from tidegate._core.refusals import body_too_large


async def read_body(request: Request, max_bytes: int = MAX_JSON_BYTES) -> bytes:
    if int(request.headers.get("content-length", "").lstrip("0") or 0) > max_bytes:
        raise body_too_large(max_bytes)
    chunks, size = [], 0
    async for chunk in request.stream():
        size += len(chunk)
        if size > max_bytes:
            raise body_too_large(max_bytes)
        chunks.append(chunk)
    return b"".join(chunks)
