import sys

import urllib3

from tests.guards.documents import docx, paragraph
from tests.guards.scanners import CLEAN_PDF
from tests.support.processes import Service, free_port


def test_the_upload_example(tmp_path, pytestconfig, monkeypatch):
    monkeypatch.delenv("CLAMD_URL", raising=False)
    port = free_port()
    command = [sys.executable, "-m", "uvicorn", "examples.guards_upload:app", "--port", port]
    with (
        Service(command, port, tmp_path / "log", cwd=pytestconfig.rootpath),
        urllib3.HTTPConnectionPool("127.0.0.1", port) as http,
    ):

        def upload(path, data):
            return http.request("POST", path, fields={"file": ("a", data)})

        assert upload("/contracts", docx(paragraph("Two words"))).json() == {
            "name": "a",
            "words": 2,
        }
        assert upload("/purchase-orders", CLEAN_PDF).json() == {"name": "a", "scanned": False}
        refused = upload("/contracts", CLEAN_PDF)
        assert (refused.status, refused.json()["code"]) == (400, "DOCUMENT_NOT_DOCX")
