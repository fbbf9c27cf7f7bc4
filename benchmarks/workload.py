"""The check that every contender makes: two sliding limits, too large ever to refuse.

Release 0.1 imports this module too, so it may use only what 0.1 has.
"""

import json
import random
import uuid

from benchmarks.harness.wrk import http_request
from tidegate import Limit

KEYS = 10_000
KEYS_PER_TENANT = 10
SIZE = 1_000_000_000
TOKENS_SIZE = 10**15 - 1
# A bucket refills more slowly than a run drains it, so every check finds one that is in use.
BUCKET_PER_MINUTE, BUCKET_BURST = 60, 1_000_000

# A minute's log gains an entry every second, so a run also pays for logs that grow.
KEY_LIMIT = Limit(id="key.1m", limit=SIZE, window_ms=60_000)
TENANT_LIMIT = Limit(id="tenant.1h", limit=SIZE, window_ms=3_600_000, scope="tenant")
LIMITS = [KEY_LIMIT, TENANT_LIMIT]

CHECK_PATH = "/v1/ratelimit/check"
METERED_AND_ALLOWED = '"allowed":true,"metered":true'


def subjects(keys):
    """(key, tenant) pairs. A tenant's keys lie far apart, so a batch seldom shares a counter."""
    generator = random.Random(0)

    def new_id():
        return str(uuid.UUID(int=generator.getrandbits(128), version=4))

    tenants = [new_id() for _ in range(max(1, keys // KEYS_PER_TENANT))]
    return [(new_id(), tenants[index % len(tenants)]) for index in range(keys)]


def token_amounts(count):
    """Return up to 200,000 amounts, all different, of the sizes that a language model reports."""
    return random.Random(0).sample(range(1, 200_001), count)


def check_requests(keys, workspace, *, subjects_in_headers=False, tokens=False):
    """Yield a request for each key. With `tokens`, the tenant's limit counts varying amounts."""
    secret_key, project_id = workspace["secret_key"], workspace["project_id"]
    fields = ("id", "limit", "window_ms", "algorithm", "scope")
    limits = [{field: getattr(limit, field) for field in fields} for limit in LIMITS]
    if tokens:
        limits[1] |= {"id": "tenant-tokens.1h", "limit": TOKENS_SIZE, "unit": "tokens"}
        amounts = iter(token_amounts(keys))
    for key, tenant in subjects(keys):
        headers = {"Authorization": f"Bearer {secret_key}", "Content-Type": "application/json"}
        if subjects_in_headers:
            headers |= {"X-Key-Id": key, "X-Tenant-Id": tenant}
        check = {"project_id": project_id, "env": "live", "key_id": key, "tenant_id": tenant}
        if tokens:
            check["amounts"] = {"tokens": next(amounts)}
        body = json.dumps(check | {"cost": 1, "limits": limits}, separators=(",", ":"))
        yield http_request("POST", CHECK_PATH, headers, body)
