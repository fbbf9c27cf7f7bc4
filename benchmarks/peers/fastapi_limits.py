"""The check route on FastAPI and `limits`, with its sliding window counter.

`hit` says only yes or no, so what remains of a limit takes a second call. With `HIT_ONLY` set,
that call is left out and the verdict says no more than `allowed`.
"""

import math
import os
import time
from functools import lru_cache
from typing import Annotated, Literal
from uuid import UUID

from fastapi import FastAPI, HTTPException, Request, Response
from limits import RateLimitItemPerSecond
from limits.aio.strategies import SlidingWindowCounterRateLimiter
from limits.storage import storage_from_string
from pydantic import BaseModel, Field
from pydantic_core import to_json

AUTHORIZATION = f"Bearer {os.environ['SECRET_KEY']}"
HIT_ONLY = "HIT_ONLY" in os.environ

limiter = SlidingWindowCounterRateLimiter(
    storage_from_string(f"async+{os.environ['REDIS_URL']}", implementation="redispy")
)
item_for = lru_cache(RateLimitItemPerSecond)
app = FastAPI()


class Limit(BaseModel):
    id: Annotated[str, Field(pattern="^[a-z0-9][a-z0-9._-]{0,63}$")]
    limit: Annotated[int, Field(ge=1, le=1_000_000_000)]
    window_ms: Annotated[int, Field(ge=1_000, le=2_678_400_000)]
    algorithm: Literal["sliding", "fixed"]
    scope: Literal["key", "tenant"]


class Check(BaseModel):
    project_id: UUID
    env: Literal["live", "test"]
    key_id: UUID
    tenant_id: UUID
    cost: Annotated[int, Field(ge=0, le=1_000)] = 1
    limits: Annotated[list[Limit], Field(min_length=1, max_length=8)]


# No dependency and no response model: both would cost the peer time.
@app.post("/v1/ratelimit/check")
async def check_route(check: Check, request: Request):
    if request.headers.get("authorization") != AUTHORIZATION:
        raise HTTPException(401)
    states = [await charge(check, limit) for limit in check.limits]
    verdict = {"allowed": all(state["allowed"] for state in states), "metered": True}
    if not HIT_ONLY:
        verdict |= details(states)
    return Response(to_json(verdict), media_type="application/json")


async def charge(check, limit):
    item = item_for(limit.limit, limit.window_ms // 1000)
    subject = check.key_id if limit.scope == "key" else check.tenant_id
    name = f"{check.project_id}:{check.env}:{subject}:{limit.id}"
    allowed = await limiter.hit(item, name, cost=check.cost)
    if HIT_ONLY:
        return {"allowed": allowed}
    reset_time, remaining = await limiter.get_window_stats(item, name)
    return {
        "id": limit.id,
        "scope": limit.scope,
        "limit": limit.limit,
        "window_ms": limit.window_ms,
        "allowed": allowed,
        "remaining": remaining,
        "reset_after_ms": int((reset_time - time.time()) * 1000),
    }


def details(states):
    now_ms = int(time.time() * 1000)
    shown = min(states, key=lambda state: (state["allowed"], state["remaining"]))
    seconds = math.ceil(shown["reset_after_ms"] / 1000)
    return {
        "now_ms": now_ms,
        "denied_by": None if shown["allowed"] else shown["id"],
        "retry_after_ms": None if shown["allowed"] else shown["reset_after_ms"],
        "limits": states,
        "skipped": [],
        "headers": {
            "X-RateLimit-Limit": f"{shown['limit']}",
            "X-RateLimit-Remaining": f"{shown['remaining']}",
            "X-RateLimit-Reset": f"{now_ms // 1000 + seconds}",
            "RateLimit-Policy": ", ".join(
                f'"{state["id"]}";q={state["limit"]};w={state["window_ms"] // 1000}'
                for state in states
            ),
            "RateLimit": f'"{shown["id"]}";r={shown["remaining"]};t={seconds}',
        },
    }
