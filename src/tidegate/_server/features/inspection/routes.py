"""Serves `/v1/guards`. The event loop receives a body, and threads do the work."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import msgspec
from fastapi import APIRouter, Request, Response
from pydantic import TypeAdapter

from tidegate._core.bounds import MAX_JSON_BYTES
from tidegate._core.json_input import parse_json
from tidegate._server.features.inspection import shapes
from tidegate._server.time_sharing import off_loop_if_large
from tidegate._server.web.bodies import read_body
from tidegate._server.web.fields import validate
from tidegate._server.web.openapi import documented_body
from tidegate._server.web.routing import api_router
from tidegate.guards import check_docx, check_pattern, check_pdf, match_values
from tidegate.guards._admission import Slots
from tidegate.guards._bounds import MAX_CONCURRENT_GUARDS, MAX_DOCX_BYTES, MAX_PDF_BYTES
from tidegate.guards._pdf import scanner_address

_DOCX_TYPE = "application/vnd.openxmlformats-officedocument.wordprocessingml.document"
_PATTERN_BODY = TypeAdapter(shapes.PatternRequest)
_MATCH_BODY = TypeAdapter(shapes.MatchRequest)


def guard_routes(clamd_url: str | None) -> APIRouter:
    if clamd_url is not None:
        scanner_address(clamd_url, "TIDEGATE_CLAMD_URL")
    router = api_router("Guards")
    # A request has its place from before its body is read, and a thread that it never waits for.
    slots = Slots()
    threads = ThreadPoolExecutor(MAX_CONCURRENT_GUARDS, "tidegate-guard")

    async def answer(
        request: Request,
        most: int,
        guard: Callable[[Any], object],
        shape: TypeAdapter[Any] | None = None,
    ) -> Response:
        """Calls the guard with the raw body or, given a `shape`, with its validated JSON."""
        with slots.acquire():
            body = raw = await read_body(request, most)
            if shape is not None:
                body = await off_loop_if_large(len(raw), lambda: validate(shape, parse_json(raw)))
            encoded = await asyncio.get_running_loop().run_in_executor(
                threads, lambda: msgspec.json.encode(guard(body))
            )
        return Response(encoded, media_type="application/json")

    @router.post("/guards/docx", response_model=shapes.Docx, openapi_extra=_raw_body(_DOCX_TYPE))
    async def docx(request: Request) -> Response:
        """Check a Word document, sent as the raw body, and get its text."""
        return await answer(request, MAX_DOCX_BYTES, check_docx)

    @router.post(
        "/guards/pdf", response_model=shapes.Pdf, openapi_extra=_raw_body("application/pdf")
    )
    async def pdf(request: Request) -> Response:
        """Check a PDF, sent as the raw body. It is scanned if the server has a scanner."""
        return await answer(request, MAX_PDF_BYTES, partial(check_pdf, scanner=clamd_url))

    @router.post(
        "/guards/pattern",
        response_model=shapes.AcceptedPattern,
        openapi_extra=documented_body(shapes.PatternRequest),
    )
    async def pattern(request: Request) -> Response:
        """Try a regular expression on hard inputs, before you save it."""
        return await answer(request, MAX_JSON_BYTES, _check_pattern, _PATTERN_BODY)

    @router.post(
        "/guards/match",
        response_model=shapes.Matches,
        openapi_extra=documented_body(shapes.MatchRequest),
    )
    async def match(request: Request) -> Response:
        """Match each value in full against its pattern, within a time limit."""
        return await answer(request, MAX_JSON_BYTES, _match_values, _MATCH_BODY)

    return router


def _check_pattern(body: shapes.PatternRequest) -> object:
    return check_pattern(body.pattern)


def _match_values(body: shapes.MatchRequest) -> object:
    return match_values((each["pattern"], each["value"]) for each in body.values)


def _raw_body(media_type: str) -> dict[str, Any]:
    schema = {"type": "string", "format": "binary"}
    return {"requestBody": {"required": True, "content": {media_type: {"schema": schema}}}}
