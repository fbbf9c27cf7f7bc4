"""Checks as the batch route takes them, and its verdicts as a local store would give them."""

from functools import lru_cache

import msgspec

from tidegate._core.subjects import address_space
from tidegate._core.terms import Terms
from tidegate._core.verdict import Verdict
from tidegate._core.windows import NEVER
from tidegate._sdk.remote.project import Project
from tidegate._sdk.remote.subjects import address_uuid, subject_uuid

BATCH_PATH = "/v1/ratelimit/batch"

Question = tuple[Terms, str, str | None, str | None]

_ADDRESSES = address_space("")


class _State(msgspec.Struct, gc=False):
    id: str
    limit: int
    allowed: bool
    remaining: int
    reset_after_ms: int


class ServerVerdict(msgspec.Struct, gc=False):
    allowed: bool
    metered: bool
    now_ms: int
    denied_by: str | None
    retry_after_ms: int | None
    limits: list[_State]


class _Reply(msgspec.Struct):
    verdicts: list[ServerVerdict]


_decode = msgspec.json.Decoder(_Reply).decode


def encode_batch(project: Project, questions: list[Question]) -> bytes:
    start = f'{{"project_id":"{project.id}","env":"{project.env}"'
    checks = []
    for terms, space, tenant, key in questions:
        as_uuid = address_uuid if space.endswith(_ADDRESSES) else subject_uuid
        of_tenant = "" if tenant is None else f',"tenant_id":"{as_uuid(space, tenant)}"'
        of_key = "" if key is None else f',"key_id":"{as_uuid(space, key)}"'
        checks.append(f"{start}{of_tenant}{of_key},{_terms_fields(terms)}")
    return f'{{"checks":[{",".join(checks)}]}}'.encode()


def decode_batch(count: int, data: bytes) -> list[ServerVerdict]:
    verdicts = _decode(data).verdicts
    if len(verdicts) != count:
        raise ValueError("one verdict for each check")
    return verdicts


def as_verdict(terms: Terms, told: ServerVerdict) -> Verdict:
    longest = NEVER if told.retry_after_ms is None else told.retry_after_ms
    readings = [
        (
            state.limit - state.remaining,
            told.now_ms + state.reset_after_ms,
            # Only the longest wait is told or ever shown. For the rest, the least one stands in.
            longest if state.id == told.denied_by else int(not state.allowed),
        )
        for state in told.limits
    ]
    return Verdict(told.allowed, True, told.now_ms, terms, readings)


@lru_cache(maxsize=4_096)
def _terms_fields(terms: Terms) -> str:
    limits = [
        {
            "id": rule.id,
            "limit": rule.limit,
            "window_ms": rule.window_ms,
            "algorithm": "sliding" if rule.sliding else "fixed",
            "scope": "key" if rule.per_key else "tenant",
            "cost": rule.units,
        }
        for rule in terms.rules
    ]
    return msgspec.json.encode({"cost": 0 if terms.peek else 1, "limits": limits}).decode()[1:]
