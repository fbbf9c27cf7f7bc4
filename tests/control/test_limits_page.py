import ast
import importlib
from pathlib import Path

import tidegate
from tidegate._core import errors, lists
from tidegate._core.bounds import Range
from tidegate._core.limits import Limit
from tidegate._server.features.limits.catalogue import CATALOGUE

# Public numbers that bound nothing for a server's users. A private name needs no entry.
NOT_LIMITS = {
    "_core.bounds": {"MB"},
    "_core.feed": {"FEED_VERSION"},
    "_core.subjects": {"MAX_SPELLED_LENGTH"},
    "_core.usage": {"MINUTE_MS"},
    "_core.algorithms.sliding": {"SLOTS"},
    "_core.algorithms.interface": {"NEVER"},
    "_core.operations": {"REFUSED"},
    "_core.periods": {"DEFAULT_ANCHOR_MS", "LATEST_ANCHOR_MS"},
    "_server.features.quotas.books": {"ROWS_PER_STEP"},
    "_counters.opening": {"DEFAULT_TIMEOUT_SECONDS"},
    "_counters.redis.script": {"CLUSTER_SLOTS"},
    "_server.health": {"PING_TIMEOUT_SECONDS"},
    "_server.hot.heads": {"MAX_HEAD_BYTES", "MAX_BODY_BYTES"},
    "_server.hot.shapes": {"ANY_LEASE_MS", "PRIOR_CHARGE", "TIME_MS"},
    "_server.running": {"SHUTDOWN_GRACE_SECONDS"},
    "_core.api_keys": {"OWN_DIGEST_BYTES"},
    "guards._children.wire": {"OUT_OF_MEMORY_STATUS"},
}


def numeric_constants():
    """Those of the server and of all that it imports."""
    root = Path(tidegate.__file__).parent
    for folder in ("_core", "_counters", "_server", "guards"):
        for path in (root / folder).rglob("*.py"):
            module = ".".join(path.relative_to(root).with_suffix("").parts)
            for statement in ast.parse(path.read_text()).body:
                for target in getattr(statement, "targets", [getattr(statement, "target", None)]):
                    name = getattr(target, "id", "_")
                    if name.isupper() and not name.startswith("_"):
                        value = getattr(importlib.import_module(f"tidegate.{module}"), name)
                        if isinstance(value, int | float | Range | Limit):
                            yield module, name


def test_every_limit_constant_is_on_the_page():
    listed = {
        (module.__name__.removeprefix("tidegate."), name)
        for modules in CATALOGUE.values()
        for module, names in modules.items()
        for name in names
    }
    found = set(numeric_constants())
    missing = {(m, name) for m, name in found - listed if name not in NOT_LIMITS.get(m, ())}
    assert not missing, "add these to features/limits/catalogue.py"
    assert listed <= found


async def test_the_page_shows_the_policy_and_the_enforcing_values(node, project, monkeypatch):
    monkeypatch.setattr(lists, "MAX_LIST_ROWS", 7)
    policy = {"plans": {"gold": {"limits": "9/hour"}}, "routes": {"GET /a|b": {"cost": 3}}}
    await node.ok("PUT", f"{project}/policy", policy)
    page = await node.ok("GET", f"{project}/limits")
    rows = next(bound for bound in page["bounds"] if bound["name"] == "MAX_LIST_ROWS")
    assert (rows["value"], rows["module"]) == (7, "tidegate._core.lists")
    assert [error["code"] for error in page["errors"]] == list(errors.CATALOGUE)
    text = (await node.call("GET", f"{project}/limits?format=markdown")).body.decode()
    assert "| gold | 9/hour | 45/hour | 25 | 50 | 30/minute | 300/minute |" in text
    assert r"| GET /a\|b | 3 |" in text
    assert "| A JSON body | 5 MB |" in text
