"""Rate limits and the event outbox for Django."""

from tidegate.django._emit import emit
from tidegate.django._middleware import RateLimitMiddleware
from tidegate.django._views import throttle

__all__ = ["RateLimitMiddleware", "emit", "throttle"]
