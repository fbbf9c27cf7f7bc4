"""The programs that open the guides to other languages."""

import runpy

import pytest
import urllib3

from tests.manual.pages import block, filled
from tests.support import typescript
from tests.support.processes import Service, free_port, program
from tests.support.project import Project, Server, bearer

POLICY = {
    "units": ["tokens"],
    "default": {"limits": ["3/hour", "900 tokens/hour", "1 concurrent"], "refund_on": ["5xx"]},
}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("server")) as server:
        yield Project(server, POLICY)


def program_on(page, project, **real):
    real |= {"https://limits.example": project.server.url, "krsk_…": project.secret_key}
    return filled(block(page, "limits.example").text, real | {'"…"': f'"{project.id}"'})


@pytest.mark.slow
def test_the_express_application_lets_in_only_keys(project, tmp_path):
    typescript.build()
    key, port = project.new_key(), free_port()
    # The default time-out is not what this is about, and a loaded machine can reach it.
    real = {"9000": port, "secretKey:": "timeoutMs: 20000, secretKey:"}
    text = program_on("from-node.md", project, **real)
    command = [program("node"), "--input-type=module", "--eval", text]
    with (
        Service(command, port, tmp_path / "log", cwd=typescript.SDK),
        urllib3.HTTPConnectionPool("127.0.0.1", port) as pool,
    ):
        assert pool.request("GET", "/items").status == 401
        reply = pool.request("GET", "/items", headers=bearer(key))
    assert reply.json() == {"tenant": key["tenant_id"]}
    assert reply.headers["X-RateLimit-Remaining"] == "2"


@pytest.mark.slow
def test_the_short_client_refuses_settles_and_refunds(project, tmp_path):
    (file := tmp_path / "client.py").write_text(program_on("from-any-language.md", project))
    guarded, key = runpy.run_path(str(file))["guarded"], project.new_key()

    def request(status):
        def handler(caller):
            return status, caller["key_id"], {"tokens": 100}

        status, headers, body = guarded("GET", "/", "192.0.2.1", key["key"], handler)
        return status, headers["X-RateLimit-Remaining"], body

    assert [request(status) for status in (200, 502, 404, 200)] == [
        (status, left, key["id"]) for status, left in zip((200, 502, 404, 200), "2110", strict=True)
    ]
    assert request(200)[2]["code"] == "RATE_LIMITED"
    verdict = project.verify(key, cost=0, amounts={"tokens": 0})["verdict"]
    assert verdict["limits"][1]["remaining"] == 600
