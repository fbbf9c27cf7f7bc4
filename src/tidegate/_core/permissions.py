"""Permissions: the names that a key holds, and that a route requires."""

import re
from collections.abc import Collection

from tidegate._core.errors import TidegateError

MAX_PERMISSIONS = 64
PERMISSION_PATTERN = "[A-Za-z0-9][A-Za-z0-9_.:/-]{0,63}"
PERMISSION_RULE = "must be 1 to 64 letters, digits or _ . : / -, starting with a letter or digit"
RUNS_PERMISSION = "runs"
"""What a restricted key needs for run URLs."""

is_permission = re.compile(PERMISSION_PATTERN).fullmatch


def permission_refusal(required: Collection[str], held: Collection[str]) -> TidegateError | None:
    """Returns the 403 for a caller that lacks any of the required permissions."""
    missing = [name for name in required if name not in held]
    if not missing:
        return None
    noun = "permission" if len(missing) == 1 else "permissions"
    message = f"This request needs the {noun} {', '.join(map(repr, missing))}."
    return TidegateError("PERMISSION_DENIED", message, {"missing": missing})
