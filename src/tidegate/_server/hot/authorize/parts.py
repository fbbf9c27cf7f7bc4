"""Writes and reads the string for an authorized request's reservation.

An address and a caller have different Cluster slots, so a request may hold several reservations in
the store: its parts. The string holds all that any node needs to end them and to correct usage.
The store knows each part by the hash of its text, so an altered one names none that exists.
"""

import base64
import hashlib
import os
from typing import Annotated

import msgspec

from tidegate._core.api_keys import Env
from tidegate._core.errors import invalid
from tidegate._core.operations import Hold, LimitSet, OnFailure, Operation, compile_limits
from tidegate._core.quotas import DEFAULT_BILLING, Billing
from tidegate._core.subjects import address_namespace
from tidegate._server.hot.parsing import NOT_USUAL, usual_namespace
from tidegate._server.hot.reservation_parsing import RESERVATION_RULE, limits_in, limits_text

PREFIX = "a1."
_SEPARATOR = "~"
_MOST_PARTS = 16
_LONGEST_TEXT = 32_000

_Subject = Annotated[str, msgspec.Meta(max_length=64)]


class Facts(msgspec.Struct, array_like=True, gc=False):
    """Says whose counters a part has charged, and what was added to usage for its request."""

    project_id: str
    env: Env
    tenant: _Subject | None
    key: _Subject | None
    on_failure: OnFailure | None
    refundable: list[str] | None
    """For an address, the ids of the limits that a cancel gives back. None for a caller."""
    at_ms: int
    key_id: str | None
    route: str
    cost: int
    amounts: dict[str, int]
    billing: Billing = DEFAULT_BILLING
    nonce: bytes = msgspec.field(default_factory=lambda: os.urandom(12))


class Part(msgspec.Struct, gc=False):
    id: str
    namespace: str
    limits: LimitSet
    facts: Facts


_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Facts).decode


def new_hold(limits: LimitSet, facts: Facts, lease_ms: int) -> Hold:
    """Returns the hold of a new part. Its `token` is the part's text."""
    packed = base64.urlsafe_b64encode(_encode(facts)).decode().rstrip("=")
    text = f"{PREFIX}{packed}.{limits_text(limits) if limits.given else ''}"
    return Hold(_id_of(text), lease_ms, None, text)


def joined(reserves: tuple[Operation, ...]) -> str | None:
    return _SEPARATOR.join([each.hold.token or "" for each in reserves if each.hold]) or None


def read_parts(workspace_id: str, reservation: str) -> list[Part]:
    """Returns the parts: those of the address, and then those of the caller."""
    try:
        texts = reservation.split(_SEPARATOR, _MOST_PARTS - 1)
        return [_read_part(workspace_id, text) for text in texts]
    except NOT_USUAL:
        raise invalid("reservation", RESERVATION_RULE) from None


def _read_part(workspace_id: str, text: str) -> Part:
    if not text.startswith(PREFIX) or len(text) > _LONGEST_TEXT or not text.isascii():
        raise ValueError
    _, packed, limits = text.split(".")
    facts = _decode(base64.urlsafe_b64decode(packed + "=="))
    if facts.key is None and facts.tenant is None:
        raise ValueError
    namespace = usual_namespace(workspace_id, facts.project_id, facts.env)
    subjects = facts.key is not None, facts.tenant is not None
    return Part(
        _id_of(text),
        namespace if facts.refundable is None else address_namespace(namespace),
        limits_in(limits, *subjects) if limits else compile_limits((), *subjects),
        facts,
    )


def _id_of(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=12).hexdigest()
