"""Schemathesis over every operation, on both databases. PROOF_EXAMPLES makes it search longer."""

import os
from collections import Counter

import pytest
import requests
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode
from schemathesis.specs.openapi import checks

from tests.guards.documents import docx, paragraph
from tests.proofs.sealed import TARGET, SealedNode, in_a_thread
from tests.proofs.world import real_values, replaced
from tests.support.checks import wire_limit
from tidegate._server.app import create_app
from tidegate._server.settings import Settings

CREDENTIALS = ("authorization", "x-tidegate-secret")
METRICS_TOKEN = "m" * 32
EXAMPLES = int(os.environ.get("PROOF_EXAMPLES", "4"))
# With a Redis URL, which nothing connects to, building the application touches no file.
DOCUMENT = create_app(Settings(redis_url="redis://unused.invalid")).openapi()
SCHEMA = schemathesis.openapi.from_dict(DOCUMENT)
OPERATIONS = [result.ok() for result in SCHEMA.get_all_operations()]
CHECKS = [
    checks.status_code_conformance,
    checks.content_type_conformance,
    checks.response_headers_conformance,
    checks.response_schema_conformance,
]

# Strings with rules that a schema can't state.
WELL_FORMED = {"url": TARGET, "schedule": "@yearly", "timezone": "Europe/Oslo", "plan": "trial"}
WELL_FORMED |= {"step": "5m", "pattern": "[a-z]+", "at": "2030-01-31T12:00:00Z"}
WELL_FORMED |= {"client_ip": "192.0.2.1"}
WELL_FORMED_BODIES = {"/v1/guards/docx": docx(paragraph("a")), "/v1/guards/pdf": b"%PDF-1.7\n"}
for path in WELL_FORMED_BODIES:
    uploads = list(DOCUMENT["paths"][path]["post"]["requestBody"]["content"])
    schemathesis.serializer.alias(uploads, "application/octet-stream")


@pytest.fixture(scope="module")
def nodes(tmp_path_factory, postgres):
    def node(**database):
        folder = tmp_path_factory.mktemp("node")
        return in_a_thread(
            SealedNode(folder, run_retry_seconds="", metrics_token=METRICS_TOKEN, **database)
        )

    with node() as first, node(database_url=postgres.new_database()) as second:
        yield first, second


def generated(operation, mode):
    cases = []

    @settings(
        max_examples=EXAMPLES, phases=[Phase.generate], suppress_health_check=list(HealthCheck)
    )
    @given(operation.as_strategy(mode) | st.none() if mode.is_negative else operation.as_strategy())
    def collect(case):
        cases.append(case)

    collect()
    return [case for case in cases if case is not None]


def variants(valid, invalid, real):
    """Requests that get less and less far: well formed, with only real ids, and as generated."""
    yield from (filled(case, real | WELL_FORMED) for case in valid[::2])
    yield from (filled(case, real) for case in valid[1::2] + invalid[1:])
    yield from (filled(case, {}) for case in invalid[:1])


def filled(case, values):
    query, body = replaced(dict(case.query or {}), values), replaced(case.body, values)
    if "wait" in query:
        query["wait"] = 0  # A long poll only takes time.
    if "url" in values:
        body = WELL_FORMED_BODIES.get(case.path, body)
        if case.path.startswith("/v1/ratelimit/"):
            # A limit's fields depend on its algorithm, and an operation's on its kind.
            for check in body.get("checks") or body.get("operations") or [body]:
                check |= {"limits": [wire_limit()], "kind": "check"}
        if case.path == "/v1/authorize":
            body = body | {"amounts": None}  # A policy must declare their units.
        if case.path.startswith("/runflow/"):
            query["token"] = values["token"]
        if case.path == "/v1/webhooks" and case.method == "POST":
            body = body | {"tenant_id": values["tenant_id"], "project_id": None}
    return case.operation.Case(
        path_parameters={name: values.get(name, v) for name, v in case.path_parameters.items()},
        headers={name: v for name, v in case.headers.items() if name.lower() not in CREDENTIALS},
        query=query,
        body=body,
        media_type=case.media_type,
    )


def credentials(node, path, real):
    if "/forward-auth" in path:
        return {"X-Tidegate-Secret": node.workspace.secret_key, "X-API-Key": real["key"]}
    token = METRICS_TOKEN if path == "/metrics" else node.workspace.secret_key
    return {"Authorization": f"Bearer {token}"}


@pytest.mark.slow
@pytest.mark.parametrize("operation", OPERATIONS, ids=lambda operation: operation.label)
def test_no_request_gets_a_500_or_a_reply_outside_the_document(nodes, operation):
    cases = [generated(operation, mode) for mode in GenerationMode]
    for node in nodes:
        real, statuses = node.run(real_values, node, operation.path), Counter()
        key = credentials(node, operation.path, real)
        with requests.Session() as session:
            session.trust_env = False
            for case in variants(*cases, real):
                reply = case.call(node.url, session, key, max_redirects=0, timeout=60)
                is_no_target = reply.status_code == 502 and "/runflow/" in case.path
                assert reply.status_code < 500 or is_no_target, (case, reply.text)
                is_about_api_key = "/runflow/" in case.path or b'"API_KEY_' in reply.content
                assert reply.status_code != 401 or is_about_api_key, case
                case.validate_response(reply, checks=CHECKS)
                statuses[reply.status_code] += 1
        assert min(statuses) < 300, f"No request got past the refusals: {statuses}"
