"""What the examples share: the policy, the counters' URL, and one customer."""

import os
from pathlib import Path

from tidegate import Caller

POLICY = Path(__file__).with_name("tidegate.toml")
COUNTERS_URL = os.environ.get("COUNTERS_URL", "memory://")

CALLERS = {"demo-key": Caller(key="key-1", tenant="acme", plan="starter")}


def identify(request):
    """Give the key's id, never the key itself: it becomes part of a counter's name."""
    return CALLERS.get(request.headers.get("X-API-Key"))
