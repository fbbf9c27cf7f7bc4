import io
import tempfile

import pytest
from fastapi import UploadFile

from tests.guards.documents import docx, paragraph
from tests.guards.refusals import refusal
from tidegate._core.bounds import MB
from tidegate.guards import check_docx, check_pdf

HELLO = docx(paragraph("Hello"))


class Trickle:
    """Like a socket: it can't seek, and gives less than it is asked for."""

    def __init__(self, data, most):
        self.data, self.most = io.BytesIO(data), most

    def read(self, size):
        return self.data.read(min(size, self.most))


def test_every_form_of_file_gives_the_same_result(tmp_path):
    path = tmp_path / "hello.docx"
    path.write_bytes(HELLO)
    for file in (HELLO, bytearray(HELLO), memoryview(HELLO), path, str(path), Trickle(HELLO, 7)):
        assert check_docx(file) == {"text": "Hello", "entries": 3}


@pytest.mark.parametrize("position", [0, len(HELLO)])
def test_a_file_is_read_from_its_start_and_left_as_it_was(position):
    with tempfile.SpooledTemporaryFile() as file:
        file.write(HELLO)
        file.seek(position)
        assert check_docx(file)["text"] == "Hello"
        assert file.tell() == position
        assert refusal(check_pdf, file).code == "PO_DOCUMENT_NOT_PDF"
        assert file.tell() == position


def test_reading_stops_at_the_limit():
    stream = Trickle(b"%PDF-" + bytes(20 * MB), MB)
    assert refusal(check_pdf, stream).code == "REQUEST_BODY_TOO_LARGE"
    assert stream.data.tell() == 10 * MB + 1


def test_what_is_not_a_readable_file_is_named(tmp_path):
    closed = io.BytesIO()
    closed.close()
    for file, cause in [
        (None, "must be bytes"),
        (io.StringIO("x"), "binary mode"),
        (UploadFile(io.BytesIO()), "pass its .file"),
        (tmp_path / "absent.docx", "No such file"),
        (tmp_path, "Is a directory"),
        (closed, "closed file"),
    ]:
        error = refusal(check_docx, file)
        assert error.code == "VALIDATION_FAILED"
        assert cause in error.details["fieldErrors"]["file"][0]
