"""Makes the page on the Python API from the docstrings of the public names."""

import ast
import importlib
import inspect
import pkgutil
from itertools import pairwise
from typing import NamedTuple

import tidegate
from tidegate._core.verdict import LimitState
from tidegate._counters.store import Health
from tidegate._sdk.enforcement.middleware import Options
from tidegate._sdk.enforcement.outcome import Outcome
from tidegate._sdk.enforcement.request import Request
from tidegate._server.features.limits.markdown import table

# Users get these from what is exported, and never import them.
_NOT_EXPORTED = (Options, Request, Outcome, LimitState, Health)
_MADE_BY_TIDEGATE = {"Verdict", "Policy", "Reservation", "AsyncReservation", "Clock"}
# The other members of these classes are for Tidegate's own use.
_ONLY = {
    "Outcome": {"caller", "verdict", "route", "reserve", "settle"},
    "Request": {"method", "path", "headers", "peer", "raw", "client_ip", "public", "caller"},
    "Policy": {"load", "from_dict", "document"},
}
_INTRODUCTION = """# Python API

Each name here is imported from the module that it is listed under. Anything whose name or module
starts with an underscore is private, and may change."""


class Entry(NamedTuple):
    name: str
    doc: str | None
    call: str | None = None
    """How it is called. It is None for a field, and for a class that users don't make."""
    members: tuple["Entry", ...] = ()


def sections():
    """Yields the title, the introduction and the entries of each public module."""
    inner = [each.name for each in pkgutil.iter_modules(tidegate.__path__, "tidegate.")]
    for name in ["tidegate", *(name for name in inner if "._" not in name)]:
        module = importlib.import_module(name)
        entries = [_entry(f"{name}.{each}", getattr(module, each)) for each in module.__all__]
        yield f"`{name}`", inspect.getdoc(module).partition("\n\nPYTEST_")[0], entries
    entries = [_entry(each.__name__, each)._replace(call=None) for each in _NOT_EXPORTED]
    yield "Options and results", "You don't import these types, but you meet them.", entries


def python_page():
    parts = [_INTRODUCTION]
    for title, introduction, entries in sections():
        parts += [f"## {title}", introduction]
        for entry in entries:
            parts += _described(entry, "###")
    return "\n\n".join(parts)


def _described(entry, level):
    parts = [f"{level} `{entry.name}`", *([f"`{entry.call}`"] if entry.call else []), entry.doc]
    fields = [each for each in entry.members if each.call is None]
    if fields:
        rows = [(f"`{each.name.split('.')[-1]}`", " ".join(each.doc.split())) for each in fields]
        parts.append(table(("Field", "Meaning"), rows))
    for method in (each for each in entry.members if each.call):
        parts += _described(method, f"{level}#")
    return parts


def _entry(name, value):
    if not inspect.isclass(value):
        return Entry(name, inspect.getdoc(value), _call(name, value))
    # `inspect.getdoc` would take a base's docstring for a class that has none.
    doc = value.__doc__ and inspect.cleandoc(value.__doc__)
    if doc and inspect.isfunction(value.__init__) and value.__init__.__doc__:
        doc += f"\n\n{inspect.getdoc(value.__init__)}"
    is_made_by_users = value.__name__ not in _MADE_BY_TIDEGATE and value not in _NOT_EXPORTED
    return Entry(name, doc, _call(name, value) if is_made_by_users else None, _members(value))


def _members(cls):
    found = {}
    for owner in (each for each in cls.__mro__ if each.__module__.startswith("tidegate")):
        body = ast.parse(inspect.getsource(owner)).body[0].body
        for node, following in pairwise([*body, None]):
            if isinstance(node, ast.AnnAssign):
                has_doc = isinstance(following, ast.Expr)
                found.setdefault(node.target.id, (following.value.value if has_doc else None, None))
            elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                member = getattr(cls, node.name)
                call = _call(node.name, member) if callable(member) else None
                found.setdefault(node.name, (ast.get_docstring(node), call))
    return tuple(
        Entry(f"{cls.__name__}.{name}", *found[name])
        for name in found
        if not name.startswith("_") and name in _ONLY.get(cls.__name__, found)
    )


def _call(name, value):
    """Returns a call with its defaults. An editor shows the types, which would crowd the page."""
    parameters = inspect.signature(value).parameters.values()
    plain = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    prefix = "await " if inspect.iscoroutinefunction(value) else ""
    return f"{prefix}{name.rpartition('.')[2]}{inspect.Signature(plain)}".replace("<factory>", "{}")
