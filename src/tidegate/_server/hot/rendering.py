"""Verdicts as JSON. An allowed one fills in a template, which the general encoding makes."""

from functools import lru_cache
from typing import Any

import msgspec
from msgspec.structs import replace

from tidegate._core.bounds import LIMIT_SIZE
from tidegate._core.headers import header_fields
from tidegate._core.terms import Terms
from tidegate._core.verdict import Verdict, verdict_fields

_encode = msgspec.json.Encoder().encode
_NUMBER = msgspec.Raw(b"%d")
_MORE_THAN_ANY = LIMIT_SIZE.most + 1


def render_verdict(verdict: Verdict, with_headers: bool = True) -> bytes:
    readings = verdict._readings
    if not (verdict.allowed and verdict.metered and readings):
        return _encode(verdict_fields(verdict, with_headers=with_headers))
    terms, now = verdict._terms, verdict.now_ms
    numbers = [now]
    least = _MORE_THAN_ANY
    shown = index = 0
    for rule in terms.rules:
        reading = readings[index]
        remaining = rule.limit - reading[0]
        numbers += (remaining, reading[1] - now)
        if remaining < least:
            least, shown = remaining, index
        index += 1  # noqa: SIM113
    if not with_headers:
        return _template(terms, None) % (*numbers,)
    full_at = readings[shown][1] + 999
    return _template(terms, shown) % (
        *numbers,
        least,
        full_at // 1000,
        least,
        (full_at - now) // 1000,
    )


@lru_cache(maxsize=4096)
def _template(terms: Terms, shown: int | None) -> bytes:
    # No limit id holds a percent sign.
    blank = Verdict(True, True, 0, terms, [(0, 0)] * len(terms.rules))
    fields: dict[str, Any] = verdict_fields(blank, with_headers=False) | {"now_ms": _NUMBER}
    fields["limits"] = [
        replace(state, remaining=_NUMBER, reset_after_ms=_NUMBER) for state in fields["limits"]
    ]
    if shown is not None:
        fields["headers"] = header_fields(terms, terms.rules[shown], "%d", "%d", "%d")
    return _encode(fields)
