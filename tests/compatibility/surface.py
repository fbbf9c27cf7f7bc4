"""The public surface, as one fact a line.

A fact that disappears is a break, unless its bounds have only been widened. So is a new `needs`
fact about something that already existed. `surface.txt` is release 0.1's, and is never edited.
`python -m tests.compatibility.surface` records what has been added to it, and with `--typescript`
the surface of the npm package.
"""

import importlib
import inspect
import re
import sys
import tempfile
from pathlib import Path

from scripts.reference import cli_commands
from tests.support import typescript
from tidegate._core.errors import CATALOGUE
from tidegate._server.app import create_app
from tidegate._server.settings import Settings

RELEASED = Path(__file__).with_suffix(".txt")
ADDED = Path(__file__).with_name("surface_additions.txt")
TYPESCRIPT = Path(__file__).with_name("surface_typescript.txt")
MODULES = ["", ".asgi", ".wsgi", ".fastapi", ".flask", ".django", ".guards", ".outbox", ".testing"]
# These are not exported, but users get them from what is.
RETURNED = ["_core.verdict.LimitState", "_counters.store.Health"]
MADE_BY_TIDEGATE = {"Verdict", "LimitState", "Health", "Policy", "Clock"}
_BOUNDS = ("type", "format", "const", "default", "minimum", "maximum", "minItems", "maxItems")
_UPPER_BOUND = re.compile(r" (maximum|maxItems)=(\S+)")


def surface():
    facts = {*_python(), *_cli(), *_http()}
    facts |= {f"setting TIDEGATE_{name.upper()}" for name in Settings.model_fields}
    return facts | {f"error {code} {kind.status}" for code, kind in CATALOGUE.items()}


def typescript_surface():
    typescript.build()
    return set(
        typescript.run("node", Path(__file__).with_name("typescript_surface.cjs")).splitlines()
    )


def breaks(before, now):
    new = now - before
    gone = {
        fact
        for fact in before - now
        if " needs " not in fact and not any(_widens(other, fact) for other in new)
    }
    return sorted(gone | {fact for fact in new if fact.partition(" needs ")[0] in before})


def recorded(path):
    return set(path.read_text().splitlines())


def _widens(new, old):
    """Says whether two facts differ only in upper bounds, which are no lower in `new`."""
    if _UPPER_BOUND.sub("", new) != _UPPER_BOUND.sub("", old):
        return False
    old_bounds = dict(_UPPER_BOUND.findall(old))
    return all(
        float(most) >= float(old_bounds.get(name, "inf"))
        for name, most in _UPPER_BOUND.findall(new)
    )


def _python():
    for suffix in MODULES:
        module = importlib.import_module(f"tidegate{suffix}")
        for name in module.__all__:
            yield from _member(f"python {module.__name__}.{name}", getattr(module, name))
    for path in RETURNED:
        module, _, name = f"tidegate.{path}".rpartition(".")
        yield from _member(f"python {name}", getattr(importlib.import_module(module), name))


def _member(name, value):
    yield name
    if inspect.isclass(value):
        for member in dir(value):
            owner = next((each for each in value.__mro__ if member in vars(each)), object)
            if owner.__module__.startswith("tidegate") and not member.startswith("_"):
                yield from _member(f"{name}.{member}", getattr(value, member))
        if value.__name__ in MADE_BY_TIDEGATE or issubclass(value, dict):
            return
    if callable(value):
        if inspect.iscoroutinefunction(value):
            yield f"{name} is async"
        for index, each in enumerate(inspect.signature(value).parameters.values()):
            yield f"{name} takes {each.name}"
            if each.kind is each.POSITIONAL_OR_KEYWORD:
                yield f"{name} takes {each.name} at {index}"
            if each.default is each.empty and each.kind not in (
                each.VAR_KEYWORD,
                each.VAR_POSITIONAL,
            ):
                yield f"{name} needs {each.name}"
            elif isinstance(each.default, str | int | float):
                yield f"{name} defaults {each.name} to {each.default!r}"


def _cli():
    for path, command in cli_commands():
        yield f"cli {path}"
        for index, each in enumerate(command.params):
            is_argument = each.param_type_name == "argument"
            names = [f"argument {index}"] if is_argument else [*each.opts, *each.secondary_opts]
            yield from (f"cli {path} takes {name}" for name in names)
            if each.required:
                yield f"cli {path} needs {names[0]}"


def _http():
    with tempfile.TemporaryDirectory() as folder:
        # With a Redis URL the application claims no file, and nothing connects until it runs.
        document = create_app(Settings(data_dir=folder, redis_url="redis://127.0.0.1:1")).openapi()
    schemas = document["components"]["schemas"]
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            name = f"http {method.upper()} {path}"
            yield name
            for each in operation.get("parameters", ()):
                yield f"{name} takes {each['name']} in {each['in']}"
                if each.get("required"):
                    yield f"{name} needs {each['name']}"
            for content in operation.get("requestBody", {}).get("content", {}).values():
                yield from _shape(f"{name} body", content.get("schema", {}), schemas, "needs")
            for status, response in operation["responses"].items():
                if status != "default":
                    yield f"{name} {status}"
                    for content in response.get("content", {}).values():
                        schema = content.get("schema", {})
                        yield from _shape(f"{name} {status}", schema, schemas, None)


def _shape(name, schema, schemas, needs):
    schema = schemas.get(schema.get("$ref", "").rpartition("/")[2], {}) | schema
    bounds = [
        f"{key}={schema[key]}" for key in _BOUNDS if key in schema and (needs or key == "type")
    ]
    if bounds:
        yield f"{name}: {' '.join(bounds)}"
    yield from (f"{name}: may be {value}" for value in schema.get("enum", ()))
    for option in schema.get("anyOf", ()):
        yield from _shape(name, option, schemas, needs)
    if "items" in schema:
        yield from _shape(f"{name}[]", schema["items"], schemas, needs)
    for field, inner in schema.get("properties", {}).items():
        yield from _shape(f"{name}.{field}", inner, schemas, needs)
        if needs:
            yield name
            if field in schema.get("required", ()):
                yield f"{name} needs {field}"


if __name__ == "__main__":
    if "--typescript" in sys.argv:
        file, facts = TYPESCRIPT, typescript_surface()
    else:
        file, facts = ADDED, surface() - recorded(RELEASED)
    file.write_text("".join(f"{fact}\n" for fact in sorted(facts)))
