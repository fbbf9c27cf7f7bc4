"""Every page, full of data, meets axe-core's rules and fits a phone, a tablet and a desktop.

With CONSOLE_SCREENSHOTS set to a folder, it also saves a picture of each.
"""

import os
from pathlib import Path

import pytest

from tests.console.browsing import press, signed_in, type_into
from tests.console.operators import apply
from tests.support.browser import axe_violations
from tests.support.processes import eventually

pytestmark = pytest.mark.slow

LONG_NAME = "Nordwestdeutsche" * 8
POLICY = {
    "units": ["tokens"],
    "default": {"tenant_multiplier": 0},
    "plans": {
        "pro": {
            "limits": [
                "13/hour",
                "10/second burst 50",
                "9,000 tokens/minute",
                "8 concurrent",
                {"rate": "1/hour", "shadow": True},
            ],
            "quotas": ["8/month", {"rate": "5,000 tokens/month", "overage": "allow"}],
        }
    },
    "routes": {"POST /chat": {"amounts": {"tokens": 4_000}, "requires": ["write"]}},
}
# The words of a table that are split over two lines, or cut off by their card.
BROKEN_WORDS = """() => {
  const broken = [];
  for (const table of document.querySelectorAll(".rows")) {
    if (table.scrollWidth > table.closest(".card").clientWidth) broken.push("the table");
    const texts = document.createTreeWalker(table, NodeFilter.SHOW_TEXT);
    while (texts.nextNode()) {
      for (const word of texts.currentNode.data.matchAll(/(?<=^|\\s)[A-Za-z]{2,12}(?=\\s|$)/g)) {
        const range = new Range();
        range.setStart(texts.currentNode, word.index);
        range.setEnd(texts.currentNode, word.index + word[0].length);
        if (range.getClientRects().length > 1) broken.push(word[0]);
      }
    }
  }
  return broken;
}"""


async def pages_with_data(node, receiver):
    await apply(node, POLICY)
    receiver.answers["/"] = 410
    for name in (LONG_NAME, "Acme", "Acme"):
        tenant = await node.new_tenant(name=name, plan="pro", metadata={"region": "eu"})
        path, target = f"/tenants/{tenant['id']}", {"tenant_id": tenant["id"], "url": receiver.url}
        await node.new_key(tenant, name=LONG_NAME, permissions=["read"], metadata={"team": "a"})
        key = await node.new_key(tenant, name="Production")
        await node.ok("POST", f"/v1/keys/{key['id']}/rotate", {"grace_seconds": 3_600})
        await node.ok("POST", f"/v1{path}/credits", {"id": "pay_1", "amount": 4, "note": "Outage"})
        for _ in range(3):
            await node.verify(key, cost=5, amounts={"tokens": 3_000})
        webhook = await node.ok("POST", "/v1/webhooks", target)
        await node.ok("POST", "/v1/events", {"tenant_id": tenant["id"], "type": "a.b", "data": {}})
        new = target | {"name": f"Sync {name}", "mode": "async", "schedule": "30 9 * * MON"}
        workflow = await node.ok("POST", "/v1/workflows", new)
        run = await node.ok("POST", workflow["run_url"], {"order": 7})

    async def has_failed():
        return (await node.ok("GET", f"/v1/runs/{run['run_id']}"))["status"] == "failed"

    await eventually(has_failed)
    lists = ("refused", "shadowed", "projects", "tenants", "policy", "policy/limits", "webhooks")
    lists += ("monitor", "monitor/workflows", "audit", "policy/edit", "nowhere")
    return {name.replace("/", "-"): f"/{name}" for name in lists} | {
        "overview": "",
        "webhook": f"/webhooks/{webhook['id']}",
        "workflow": f"/monitor/workflows/{workflow['id']}",
        "run": f"/monitor/runs/{run['run_id']}",
        "new-workflow": "/monitor/workflows#new-workflow",
        "billing": f"{path}/billing",
        "tenant": path,
    }


async def faults_of(page, name, scheme):
    faults = {f"{name}: {rule}": nodes for rule, nodes in (await axe_violations(page)).items()}
    for width in (800, 1100, 1280) if scheme == "light" else (360,):
        await page.set_viewport_size({"width": width, "height": 800})
        if await page.evaluate("document.documentElement.scrollWidth") > width:
            faults[f"{name} at {width}"] = "too wide"
        if broken := await page.evaluate(BROKEN_WORDS):
            faults[f"words of {name} at {width}"] = broken
    if folder := os.environ.get("CONSOLE_SCREENSHOTS"):
        await page.screenshot(path=Path(folder, f"{scheme}-{name}.png"), full_page=True)
    return faults


@pytest.mark.parametrize(("scheme", "width"), [("light", 1280), ("dark", 360)])
async def test_every_page_is_accessible_and_fits(node, receiver, scheme, width):
    home, faults = f"/console/{node.workspace.project_id}/live", {}
    options = {"color_scheme": scheme, "viewport": {"width": width, "height": 800}}
    async with signed_in(node.url, node.workspace.secret_key, **options) as page:
        faults |= await faults_of(page, "first-run", scheme)
        pages = {"new-project": "/console/projects", "sign-in": "/console/sign-in"}
        pages |= {
            name: home + path for name, path in (await pages_with_data(node, receiver)).items()
        }
        for name, address in pages.items():
            await page.goto(address)
            faults |= await faults_of(page, name, scheme)

        await press(page, "Edit overrides")
        await type_into(page, "Limits", "20/hour; 5/minute")
        await press(page, "Save overrides")
        faults |= await faults_of(page, "effects", scheme)
        await page.goto(f"{home}/policy/edit")
        await apply(node, POLICY | {"plans": {"pro": {"limits": "20/hour"}}})
        draft = page.get_by_label("Draft")
        await draft.fill((await draft.input_value()).replace("13/hour", "5/minute"))
        await page.get_by_role("button", name="Keep both changes").wait_for()
        faults |= await faults_of(page, "conflict", scheme)
    assert not faults, "\n".join(f"{name}: {found}" for name, found in faults.items())
