import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.guards.refusals import refusal
from tests.guards.scanners import CLEAN_PDF, MARKED_PDF, MARKER, Clamd, scanner_that_says
from tests.support.processes import free_port
from tidegate._core.bounds import MB
from tidegate.guards import _pdf, check_pdf

UNAVAILABLE = "PO_DOCUMENT_SCAN_UNAVAILABLE"


@pytest.fixture(scope="module")
def clamd(tmp_path_factory):
    with Clamd(tmp_path_factory.mktemp("clamd")) as server:
        yield server


@given(st.integers(0, len(CLEAN_PDF)), st.binary(max_size=8))
def test_with_no_scanner_only_the_start_decides(cut, rest):
    data = CLEAN_PDF[:cut] + rest
    if data[:5] == b"%PDF-":
        assert check_pdf(data) == {"scanned": False}
    else:
        assert refusal(check_pdf, data).code == "PO_DOCUMENT_NOT_PDF"


def test_the_size_limit_is_10_mb():
    assert check_pdf(CLEAN_PDF.ljust(10 * MB)) == {"scanned": False}
    error = refusal(check_pdf, CLEAN_PDF.ljust(10 * MB + 1))
    assert (error.status, error.code) == (413, "REQUEST_BODY_TOO_LARGE")


@pytest.mark.parametrize("kind", ["url", "unix_url"])
def test_clamd_passes_a_clean_file_and_names_a_finding(clamd, kind):
    url = getattr(clamd, kind)
    assert check_pdf(CLEAN_PDF, scanner=url) == {"scanned": True}
    error = refusal(check_pdf, MARKED_PDF, scanner=url)
    assert (error.status, error.code) == (400, "PO_DOCUMENT_INFECTED")
    assert error.details == {"signature": "Tidegate.Marker.UNOFFICIAL"}


def test_the_largest_file_is_scanned_to_its_end(clamd):
    data = CLEAN_PDF.ljust(10 * MB - len(MARKER)) + MARKER
    assert refusal(check_pdf, data, clamd.url).code == "PO_DOCUMENT_INFECTED"


def test_a_frozen_scanner_is_unavailable_until_it_thaws(clamd, monkeypatch):
    clamd.freeze()
    try:
        with monkeypatch.context() as patch:
            patch.setattr(_pdf, "SCAN_SECONDS", 0.1)
            error = refusal(check_pdf, CLEAN_PDF, clamd.url)
    finally:
        clamd.thaw()
    assert (error.status, error.code) == (503, UNAVAILABLE)
    assert "did not answer" in error.message
    assert check_pdf(CLEAN_PDF, clamd.url) == {"scanned": True}


def test_a_scanner_that_is_down_is_unavailable_and_logged(tmp_path, caplog):
    for url in (f"tcp://127.0.0.1:{free_port()}", f"unix://{tmp_path}/absent"):
        assert refusal(check_pdf, CLEAN_PDF, url).code == UNAVAILABLE
    assert "Connection refused" in caplog.text


def test_a_file_past_the_scanners_own_limits_is_not_clean(tmp_path):
    with Clamd(tmp_path, "MaxFileSize 1M", "StreamMaxLength 3M") as small:
        assert check_pdf(CLEAN_PDF, small.url) == {"scanned": True}
        for size in (2 * MB, 4 * MB):
            assert refusal(check_pdf, CLEAN_PDF.ljust(size), small.url).code == UNAVAILABLE


@pytest.mark.parametrize(
    "reply",
    [b"", b"stream: OK", b"OK\0", b"stream: NOT OK\0", b"stream: x ERROR\0", b"\xff" * 5_000],
    ids=lambda reply: repr(reply[:20]),
)
def test_an_unclear_answer_is_not_clean(reply):
    with scanner_that_says(reply) as url:
        assert refusal(check_pdf, CLEAN_PDF, url).code == UNAVAILABLE


@pytest.mark.parametrize(
    "url",
    ["", "127.0.0.1:3310", "http://127.0.0.1", "tcp://", "tcp://127.0.0.1:x", "unix://a/b", 1],
)
def test_a_bad_scanner_url_never_means_no_scan(url):
    assert list(refusal(check_pdf, CLEAN_PDF, url).details["fieldErrors"]) == ["scanner"]


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"\xef\xbb\xbf" + CLEAN_PDF, "at offset 3, after a UTF-8 byte order mark."),
        (b"\xef\xbb\xbf\n" + CLEAN_PDF, r"after a UTF-8 byte order mark and '\n'."),
        (b"\r\n" + CLEAN_PDF, r"at offset 2, after white space, '\r\n'."),
        (b"HTTP/1.1 200 OK\r\nServer: a\r\n\r\n" + CLEAN_PDF, r"after 'HTTP/1.1 200 OK\r\nSer'…"),
        (b"<!DOCTYPE html>", "does not start with %PDF-, but with '<!DOCTYPE html>'."),
        (b"", "it is empty"),
    ],
    ids=["mark", "mark and line", "line", "headers", "page", "empty"],
)
def test_a_refusal_says_what_came_before_the_header(data, words):
    error = refusal(check_pdf, data)
    assert error.code == "PO_DOCUMENT_NOT_PDF"
    assert words in error.message
