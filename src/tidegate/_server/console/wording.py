"""Says in words what a stored value is, and what an audit entry records."""

import json
import re
from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Any

from tidegate._core.audit_chain import AuditEntry
from tidegate._core.rates import rate_text
from tidegate._server.console.rendering import counted, duration, time_text

_CHANGES_NAMED = 5
_is_time = re.compile(r"\d{4}-\d\d-\d\dT[\d:.]+Z").fullmatch

# What each action did to its subject. The fields are those of the entry's details.
_DEEDS = {
    "workspace.created": "The workspace {name} was created",
    "secret_key.created": "The {role} secret key {target} was created",
    "secret_key.revoked": "The {role} secret key {target} was revoked",
    "project.created": "The project {target} was created",
    "project.deleted": "The project {target} was deleted",
    "tenant.created": "The tenant {target} was created",
    "tenant.deleted": "The tenant {target} was deleted",
    "tenant.reset": "{target}: the {env} usage of {what_was_reset} was reset",
    "credits.granted": "{target}: {env} credits for {amount} {unit} were {how}, as {id}{note}",
    "keys.imported": "{target}: keys were imported, {imported} new and {existing} known",
    "client.added": "{target}: the client {client_id} was added",
    "client.removed": "{target}: the client {client_id} was removed",
    "portal_link.created": "{target}: a link to its {env} portal was made, for {can}",
    "key.created": "{owner}: the {env} key {target} was created",
    "key.revoked": "{owner}: the {env} key {target} was revoked",
    "key.rotated": "{owner}: the {env} key {target} was rotated, with {grace}",
    "webhook.created": "{owner}: the webhook {target} was created",
    "webhook.deleted": "{owner}: the webhook {target} was deleted",
    "webhook.redelivered": "{owner}: the backlog of {target} was redelivered, {pending} in all",
    "webhook.secret_rotated": "{owner}: the signing secret of {target} was rotated",
    "webhook.skipped": "{owner}: delivery {sequence} to {target} was skipped",
    "webhook.tested": "{owner}: a test event was queued for {target}",
    "workflow.created": "{owner}: the workflow {target} was created",
    "workflow.deleted": "{owner}: the workflow {target} was deleted",
    "workflow.run_retried": "{owner}: {run_id} of {target} was retried",
    "workflow.secret_rotated": "{owner}: the signing secret of {target} was rotated",
    "workflow.token_rotated": "{owner}: the run URL of {target} was replaced",
}
_SWITCHES = {"disabled": ("enabled", "disabled"), "active": ("paused", "resumed")}


def describe(value: Any, *, in_full: bool = False) -> str | None:
    """Describes a stored value. `in_full` adds the ids that tell limits of one rate apart."""
    if isinstance(value, list):
        separator = "; " if value and isinstance(value[0], dict) else ", "
        return separator.join(str(describe(each, in_full=in_full)) for each in value) or "none"
    if isinstance(value, dict) and {"algorithm", "limit", "id", "scope"} <= value.keys():
        if in_full:
            return f"{rate_text(value)} as {value['id']}, per {value['scope']}"
        return rate_text(value)
    if isinstance(value, dict) and {"limit", "period"} <= value.keys():
        notify = f", notifying at {describe(value['notify'])}%" if "notify" in value else ""
        return rate_text(value) + notify
    if isinstance(value, dict):
        parts = (f"{name} {describe(each, in_full=in_full)}" for name, each in value.items())
        return ", ".join(parts) or "empty"
    if isinstance(value, str):
        return time_text(datetime.fromisoformat(value)) if _is_time(value) else value
    if type(value) is int:
        return f"{value:,}"
    return None if value is None else str(value).lower()


def describe_both(before: Any, after: Any) -> tuple[str | None, str | None]:
    """Describes both sides of a change, in as much detail as it takes to tell them apart."""
    in_full = describe(before) == describe(after) or len(_scopes(before) | _scopes(after)) > 1
    return describe(before, in_full=in_full), describe(after, in_full=in_full)


def sentence(entry: AuditEntry, owner_id: str | None) -> str:
    """Says what an entry records. It names each record by its id, for the page to link."""
    owner = owner_id or entry.project_id
    try:
        return _sentence(entry, entry.details, owner) + "."
    except (LookupError, TypeError, ValueError, AttributeError):
        # The action is from a later release, or the entry was tampered with.
        return f"{entry.target_id}: {re.sub('[._]', ' ', entry.action)}."


def _sentence(entry: AuditEntry, details: Mapping[str, Any], owner: str | None) -> str:
    kind, target = entry.action.partition(".")[0], entry.target_id
    if entry.action == "policy.updated":
        named = details["changes"][:_CHANGES_NAMED]
        changes = [_change(each["place"], each["before"], each["after"]) for each in named]
        if more := details["total_changes"] - len(named):
            changes.append(f"and {counted(more, 'more change')}")
        return f"{target}: {'; '.join(changes)}"
    if entry.action.endswith(".updated"):
        subject = target if kind in ("project", "tenant") else f"{owner}, {kind} {target}"
        return f"{subject}: {'; '.join(_changes(details['before'], details['after']))}"
    fields = {name: describe(value) for name, value in details.items()}
    fields |= _phrases(entry.action, details)
    return _DEEDS[entry.action].format_map(fields | {"target": target, "owner": owner})


def _phrases(action: str, details: Mapping[str, Any]) -> dict[str, str]:
    """Returns the parts of an action's sentence that are more than a detail as it is stored."""
    if action == "key.rotated":
        seconds = details["grace_seconds"]
        return {"grace": f"a grace of {duration(seconds * 1000)}" if seconds else "no grace"}
    if action == "tenant.reset":
        limits = f"the key {details['key_id']}" if details["key_id"] else "its limits"
        return {"what_was_reset": limits + (" and its quotas" if details["quotas"] else "")}
    if action == "credits.granted":
        return {
            "amount": f"{abs(details['amount']):,}",
            "unit": details["unit"] or "requests",
            "how": "granted" if details["amount"] > 0 else "taken back",
            "note": f" ({details['note']})" if details["note"] else "",
        }
    return {}


def _changes(before: Mapping[str, Any], after: Mapping[str, Any]) -> Iterator[str]:
    for name, value in after.items():
        if name in _SWITCHES:
            yield _SWITCHES[name][value]
        elif name == "metadata":  # It is the vendor's own JSON, whatever it may look like.
            yield _change(name, json.dumps(before[name] or {}), json.dumps(value or {}))
        elif name == "plan":
            yield _change(name, before[name] or "default", value or "default")
        else:
            yield _change(name, before[name], value)


def _change(place: str, before: Any, after: Any) -> str:
    was, now = describe_both(before, after)
    if list in (type(before), type(after)):  # In a sentence, a semicolon starts the next change.
        was, now = (text and text.replace("; ", " and ") for text in (was, now))
    if was is None:
        return f"{place}, set to {now}"
    return f"{place}, {was} removed" if now is None else f"{place}, {was} to {now}"


def _scopes(value: Any) -> set[str]:
    limits = value if isinstance(value, list) else []
    return {each.get("scope", "") for each in limits if isinstance(each, dict)}
