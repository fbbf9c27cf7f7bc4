import re

import pytest

from tests.support.browser import open_page
from tests.support.checks import check_body
from tidegate._server.hot import shapes


@pytest.mark.shared_node
async def test_every_reference_in_the_document_resolves(node):
    answer = await node.call("GET", "/openapi.json", key=None)
    referenced = set(re.findall(r'"\$ref":"#/components/schemas/([^"]+)"', answer.body.decode()))
    assert {"CheckedLimit", "Verdict", "Error"} <= referenced
    assert referenced <= answer.json["components"]["schemas"].keys()


@pytest.mark.shared_node
async def test_a_405_names_every_method_of_its_path(node):
    paths = (await node.call("GET", "/openapi.json", key=None)).json["paths"]
    for path in ("/v1/tenants", "/v1/tenants/{tenant_id}", "/v1/ratelimit/check"):
        answer = await node.call("PUT", path)
        assert answer.error == (405, "METHOD_NOT_ALLOWED")
        assert answer.headers["Allow"] == ", ".join(sorted(paths[path])).upper()


@pytest.mark.shared_node
async def test_replies_have_exactly_the_documented_fields(node):
    verdict = (await node.call("POST", "/v1/ratelimit/check", check_body())).json
    batch = (await node.call("POST", "/v1/ratelimit/batch", {"checks": [check_body()]})).json
    assert shapes.Verdict(**verdict).model_dump() == verdict
    assert shapes.BatchReply(**batch).model_dump() == batch


@pytest.mark.slow
@pytest.mark.shared_node
async def test_the_page_works_with_no_outside_request(node):
    async with open_page(node.url) as page:
        await page.goto("/")
        await page.locator('[data-path="/v1/ratelimit/check"]').click()
        await page.get_by_role("button", name="Try it out").click()
        assert "per-minute" in await page.locator("textarea").input_value()
