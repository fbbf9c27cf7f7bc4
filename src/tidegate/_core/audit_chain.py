"""Computes and checks the audit log's hash chain. What is hashed, and how, is a stored format."""

import hashlib
from typing import Any

import msgspec

_encode = msgspec.json.Encoder(order="sorted").encode


class AuditEntry(msgspec.Struct, gc=False):
    workspace_id: str
    sequence: int
    at: str
    actor: str
    action: str
    project_id: str | None
    target_id: str
    details: Any
    hash: str = ""


def canonical_json(value: Any) -> str:
    return _encode(value).decode()


def entry_hash(entry: AuditEntry, previous: str | None) -> str:
    """Returns the SHA-256 of a JSON array of the previous hash and every field but `hash`."""
    return hashlib.sha256(_encode((previous, *msgspec.structs.astuple(entry)[:-1]))).hexdigest()


class ChainCheck:
    """Takes a chain's entries in order, and keeps none of them.

    `kept_head` is a head that was noted earlier. Only it can show that the tail was cut.
    """

    def __init__(self, kept_head: str | None = None) -> None:
        self.entries = 0
        self.head: str | None = None
        self.first_bad: int | None = None
        self._awaited = kept_head

    def add(self, entry: AuditEntry) -> None:
        self.entries += 1
        if self.first_bad is None and (
            entry.sequence != self.entries or entry.hash != entry_hash(entry, self.head)
        ):
            self.first_bad = self.entries
        self.head = entry.hash
        if entry.hash == self._awaited:
            self._awaited = None

    def result(self) -> dict[str, Any]:
        first_bad = self.first_bad or (self.entries + 1 if self._awaited else None)
        return {
            "ok": first_bad is None,
            "entries": self.entries,
            "head": self.head,
            "first_bad": first_bad,
        }
