"""The portal's limits."""

from tidegate._core.limits import Limit

LINK_SECONDS = 600
SESSION_SECONDS = 3_600
ENDED_LINK_KEPT_SECONDS = 7 * 86_400
MAX_FORM_BYTES = 64 * 1024
REQUESTS = Limit.parse("5/second burst 200", name="portal-requests")
CHANGES = Limit.parse("300/hour", name="portal-changes")
FAILED_LOOK_UPS = Limit.parse("120/minute", name="portal-failures")
CONCURRENT_REQUESTS = 2
MAX_REMEMBERED = 100_000
MAX_REDELIVERED = 1_000
METERED_SUBJECTS = 100
METERED_ROUTE_LIMITS = 200
