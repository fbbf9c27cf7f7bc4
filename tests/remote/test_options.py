"""`read_key`, `exempt_when` and a throttle's functions, with a server's keys."""

import pytest

from tests.middleware.frameworks import FRAMEWORKS, SERVERS, Builder, header, later
from tests.support.processes import free_port
from tests.support.project import bearer
from tidegate import Gate

POLICY = {"default": {"limits": "2/hour"}, "routes": {"POST /": {"requires": ["write"]}}}


@pytest.fixture(params=FRAMEWORKS)
def build(request):
    with Builder(request.param) as builder:
        yield builder


@pytest.fixture
def gate(project):
    project.set_policy(POLICY)
    with Gate(project.server.url, **project.options) as gate:
        yield gate


@pytest.mark.parametrize("read_key", [header("Ours"), later(header("Ours"))], ids=["sync", "async"])
def test_read_key_comes_before_the_usual_headers(build, gate, project, read_key):
    key = project.new_key()
    send = build(gate=gate, api_keys=True, read_key=read_key)
    assert send(ours=key["key"], headers={"Authorization": "Bearer tg_other"}).quota == (2, 1)
    assert send(headers=bearer(key)).quota == (2, 0)
    assert send(ours="wrong é", headers=bearer(key)).json()["code"] == "API_KEY_INVALID"
    assert send().json()["code"] == "API_KEY_MISSING"


def test_a_failing_read_key_is_named_and_the_key_is_not_logged(build, gate, project, caplog):
    key = project.new_key()["key"]
    assert (
        build(gate=gate, api_keys=True, read_key=header("Ours", str.encode))(ours=key).status == 500
    )
    assert "The read_key function" in caplog.text and key not in caplog.text


def test_an_exempt_request_is_verified_and_is_not_usage(build, gate, project):
    tenant = project.new_tenant()
    reader, writer = (project.new_key(tenant, permissions=[name]) for name in ("read", "write"))
    send = build(gate=gate, api_keys=True, exempt_when=lambda request: "X-Free" in request.headers)
    assert [send("POST /", headers=bearer(writer), free=1).status for _ in range(3)] == [200] * 3
    assert send("POST /", headers=bearer(reader), free=1).json()["code"] == "PERMISSION_DENIED"
    assert send(free=1).json()["code"] == "API_KEY_MISSING"
    assert send(headers=bearer(writer)).quota == (2, 1)
    gate.close()
    assert project.usage() == (1, 0)


def test_a_subject_is_counted_on_the_server_and_given_back_after_a_refusal(build, gate, project):
    keys = [project.new_key(metadata={"rate": "3/hour"}) for _ in range(2)]
    throttle = build.throttle(lambda request: request.caller.metadata["rate"], per=header("Org"))
    send = build(throttle, gate=gate, api_keys=True)
    statuses = [send(org="o", headers=bearer(key)).status for key in keys for _ in range(3)]
    assert statuses == [200, 200, 429, 200, 429, 429]
    assert send(org="o").status == 401


@pytest.mark.parametrize("per", ["key", header("Key")], ids=["key", "function"])
def test_a_throttle_on_a_unit_passes_while_the_servers_policy_is_unknown(build, project, per):
    with Gate(f"http://127.0.0.1:{free_port()}", **project.options) as gate:
        send = build(build.throttle("5 tokens/hour", per=per), gate=gate, policy=SERVERS)
        assert send(key="k", tokens=9).status == 200
