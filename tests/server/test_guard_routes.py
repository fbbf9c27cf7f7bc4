import asyncio
import io
import threading

import pytest

from tests.guards.documents import bomb, docx, paragraph
from tests.guards.scanners import CLEAN_PDF, MARKED_PDF, Clamd
from tests.support.node import Node
from tests.support.processes import eventually
from tidegate import TidegateError
from tidegate._core.bounds import MB
from tidegate._server.features.inspection import routes
from tidegate.guards._patterns import guard as pattern_guard

GUARDS = ("docx", "pdf", "pattern", "match")


def guard(node, name, body=None, **options):
    return node.call("POST", f"/v1/guards/{name}", body, **options)


@pytest.mark.shared_node
async def test_every_guard_needs_a_secret_key_and_is_documented(node):
    paths = (await node.call("GET", "/openapi.json")).json["paths"]
    for name in GUARDS:
        assert (await guard(node, name, key=None)).error == (401, "UNAUTHENTICATED")
        assert paths[f"/v1/guards/{name}"]["post"]["requestBody"]["required"]


async def test_a_document_gives_its_text_and_no_sql_runs(node):
    await guard(node, "pdf", data=CLEAN_PDF)
    with node.recording_sql() as statements:
        answer = await guard(node, "docx", data=docx(paragraph("Grüße 你好")))
    assert (answer.status, answer.json) == (200, {"text": "Grüße 你好", "entries": 3})
    assert statements == []
    answer = await guard(node, "docx", data=docx("<w:altChunk/>"))
    assert answer.json["leftOut"] == ["imported documents"]


@pytest.mark.shared_node
async def test_bad_files_get_their_codes(node):
    for name, data, error in [
        ("docx", b"", (400, "DOCUMENT_NOT_DOCX")),
        ("docx", CLEAN_PDF, (400, "DOCUMENT_NOT_DOCX")),
        ("docx", bomb(), (413, "DOCUMENT_UNCOMPRESSED_TOO_LARGE")),
        ("pdf", docx(""), (400, "PO_DOCUMENT_NOT_PDF")),
    ]:
        assert (await guard(node, name, data=io.BytesIO(data))).error == error


@pytest.mark.parametrize(("name", "most"), [("docx", 32), ("pdf", 10), ("match", 5)])
@pytest.mark.shared_node
async def test_a_body_with_no_declared_length_is_counted_as_it_streams(node, name, most):
    async def chunks():
        for _ in range(most):
            yield b"%PDF-".ljust(MB)
        yield b" "

    answer = await guard(node, name, data=chunks())
    assert answer.error == (413, "REQUEST_BODY_TOO_LARGE")
    assert answer.json["details"] == {"maxBytes": most * MB}


@pytest.mark.shared_node
async def test_the_largest_pdf_passes_unscanned_when_there_is_no_scanner(node):
    answer = await guard(node, "pdf", data=io.BytesIO(MARKED_PDF.ljust(10 * MB)))
    assert answer.json == {"scanned": False}


async def test_a_pdf_is_scanned_and_never_passes_while_the_scanner_is_down(tmp_path):
    with Clamd(tmp_path) as clamd:
        async with Node(tmp_path, clamd_url=clamd.url) as node:
            assert (await guard(node, "pdf", data=CLEAN_PDF)).json == {"scanned": True}
            answer = await guard(node, "pdf", data=MARKED_PDF)
            assert answer.error == (400, "PO_DOCUMENT_INFECTED")
            clamd.kill()
            answer = await guard(node, "pdf", data=CLEAN_PDF)
            assert answer.error == (503, "PO_DOCUMENT_SCAN_UNAVAILABLE")


def test_a_bad_scanner_url_stops_the_start():
    with pytest.raises(TidegateError, match="TIDEGATE_CLAMD_URL: must be tcp://"):
        routes.guard_routes("127.0.0.1:3310")


async def test_patterns_are_accepted_or_refused(node, monkeypatch):
    monkeypatch.setattr(pattern_guard, "TRIAL_SECONDS", 60)  # Only CPU time decides.
    assert (await guard(node, "pattern", {"pattern": r"^\d{5}$"})).json == {"ok": True}
    for pattern in ("(", "^(a|aa)+$", "a" * 201):
        assert (await guard(node, "pattern", {"pattern": pattern})).error == (
            400,
            "PATTERN_REFUSED",
        )


@pytest.mark.shared_node
async def test_values_are_sorted_by_outcome(node):
    values = [{"pattern": "^(a|aa)+$", "value": value} for value in ("aa", "b", "a" * 60 + "!")]
    answer = await guard(node, "match", {"values": values})
    assert answer.json == {"passed": [0], "failed": [1], "notChecked": [2]}


@pytest.mark.shared_node
async def test_bad_fields_are_named(node):
    for name, body, place in [
        ("pattern", {}, "pattern"),
        ("pattern", {"pattern": 5}, "pattern"),
        ("pattern", {"pattern": "a", "flags": "i"}, "flags"),
        ("match", [], "body"),
        ("match", {"values": [{"pattern": "a", "value": 5}]}, "values.0.value"),
        ("match", {"values": [{"pattern": "a", "value": "a", "id": 1}]}, "values.0.id"),
    ]:
        assert list((await guard(node, name, body)).bad_fields) == [place]


async def test_a_node_full_of_guard_work_refuses_more_and_serves_the_rest(node, monkeypatch):
    working, released = [], threading.Event()

    def stall(body):
        working.append(body)
        return {"released": released.wait(60)}

    monkeypatch.setattr(routes, "check_docx", stall)
    held = asyncio.gather(*(guard(node, "docx", data=b"x") for _ in range(32)))
    try:
        await eventually(lambda: len(working) == 32)
        for name in GUARDS:
            answer = await guard(node, name, data=b"x")
            assert (answer.error, answer.headers["Retry-After"]) == ((503, "GUARDS_BUSY"), "1")
        assert (await node.call("GET", "/health/ready")).status == 200
    finally:
        released.set()
    assert [answer.json for answer in await held] == [{"released": True}] * 32
    assert (await guard(node, "pdf", data=CLEAN_PDF)).status == 200
