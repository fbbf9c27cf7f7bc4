"""A project whose tenants each have their own anchor and credits, for `quotas.py`."""

import asyncio
import json
import uuid
from datetime import UTC, datetime

import msgspec

from benchmarks.control_plane import insert
from benchmarks.harness.wrk import http_request
from benchmarks.workload import KEYS, LIMITS, SIZE, subjects
from tidegate import Limit
from tidegate._core.api_keys import api_key_digest
from tidegate._core.credentials import new_key
from tidegate._core.limits import encode_limits
from tidegate._core.quotas import REQUESTS, Billing
from tidegate._server.db.schema import moment
from tidegate._server.features.keys.tables import api_keys
from tidegate._server.features.policies.tables import policies
from tidegate._server.features.tenants.tables import tenants

_FIRST_ANCHOR_MS, _ANCHOR_STEP_MS = 1_577_836_800_000, 61 * 60_000
_ONE_MORE = Limit(id="tenant.1d", limit=SIZE, window_ms=86_400_000, scope="tenant")


def policy(with_quota, period="month"):
    """On the plan `within` a tenant stays inside its quota, and on `beyond` it spends credits."""
    limits = LIMITS if with_quota else [*LIMITS, _ONE_MORE]
    default = {"limits": encode_limits(limits), "tenant_multiplier": 0, "ip": []}
    quotas = {
        "within": {"quotas": [{"limit": SIZE, "period": period, "notify": [80, 100]}]},
        "beyond": {"quotas": [{"limit": 1, "period": period}]},
    }
    return {"default": default, "plans": quotas if with_quota else {name: {} for name in quotas}}


def callers(tenant_count):
    """Returns (key, tenant) pairs. A tenant's keys lie far apart."""
    keys = [key for key, _ in subjects(max(KEYS, tenant_count))]
    ids = [str(uuid.uuid5(uuid.NAMESPACE_OID, key)) for key in keys[:tenant_count]]
    return [(key, ids[number % tenant_count]) for number, key in enumerate(keys)]


def tenant_rows(workspace, ids, anchor_ms=None):
    own = {name: workspace[name] for name in ("workspace_id", "project_id")}
    own |= {"created_at": datetime.now(UTC), "disabled": False}
    rows = []
    for number, tenant in enumerate(ids):
        anchor = anchor_ms or _FIRST_ANCHOR_MS + number * _ANCHOR_STEP_MS
        by_env = {
            "live": Billing(anchor, granted={REQUESTS: SIZE + number}),
            "test": Billing(anchor),
        }
        rows.append(
            own
            | {"id": tenant, "name": tenant, "external_id": f"cus_{number}", "position": number}
            | {"plan": "beyond" if number % 2 else "within", "billing_anchor": moment(anchor)}
            | {"billing": msgspec.to_builtins(by_env)}
        )
    return rows


def add_tenants(url, workspace, document, tenant_count, anchor_ms=None):
    """Writes a policy, tenants and keys straight into the database. Returns the keys' secrets."""
    pairs = callers(tenant_count)
    secrets = [new_key("tg_live_") for _ in pairs]
    own = {name: workspace[name] for name in ("workspace_id", "project_id")}
    own |= {"created_at": datetime.now(UTC), "env": "live", "kind": "standard", "hint": ""}
    keys = [
        own
        | {"id": key, "tenant_id": tenant, "position": number}
        | {"digest": api_key_digest(secrets[number], "live")}
        for number, (key, tenant) in enumerate(pairs)
    ]
    rows = {
        policies: [{"project_id": own["project_id"], "document": json.dumps(document)}],
        tenants: tenant_rows(workspace, [each for _, each in pairs[:tenant_count]], anchor_ms),
        api_keys: keys,
    }
    asyncio.run(insert(url, rows))
    return secrets


def verify_requests(workspace, secrets):
    headers = {"Authorization": f"Bearer {workspace['secret_key']}"}
    bodies = (json.dumps({"project_id": workspace["project_id"], "key": key}) for key in secrets)
    return [http_request("POST", "/v1/keys/verify", headers, body) for body in bodies]
