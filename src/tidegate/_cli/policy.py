"""Defines `tidegate policy`."""

import sys
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from tidegate._cli.client import Client
from tidegate._cli.options import Project
from tidegate._cli.output import AsJson, show_json, show_table, warn
from tidegate._cli.replay import replay
from tidegate._core.errors import TidegateError, extra_missing
from tidegate._core.feed_for_0_1 import notice_for_0_1
from tidegate._core.policy import Policy, parse_policy
from tidegate._core.policy.files import policy_file
from tidegate._core.policy.warnings import policy_warnings
from tidegate._core.policy_changes import policy_changes
from tidegate._core.rates import rates_text
from tidegate._server.features.limits.markdown import as_markdown
from tidegate._server.features.limits.plans import plan_summaries

app = typer.Typer(help="Check, try, apply and read a project's policy.", no_args_is_help=True)

_File = Annotated[Path, typer.Argument(help="The policy file, in TOML or JSON.")]
_USUAL_FILE = Path("tidegate.toml")


@app.command()
def check(file: _File = _USUAL_FILE, as_json: AsJson = False) -> None:
    """Find a policy file's errors and likely mistakes.

    It also shows what each plan allows. It needs no server.
    """
    with policy_file(file) as data:
        policy = parse_policy(data)
    _show(policy, as_json)
    warn(policy_warnings(policy, data))


@app.command()
def apply(
    file: _File = _USUAL_FILE,
    dry_run: Annotated[
        bool,
        typer.Option("--dry-run", help="Show the changes and any refusal, but change nothing."),
    ] = False,
    project: Project = None,
    as_json: AsJson = False,
) -> None:
    """Make a file the project's policy.

    It shows what changes.
    """
    # Read once, so that what is sent is what was shown. A pipe is empty the second time.
    with policy_file(file) as data:
        policy = parse_policy(data)
    client = Client()
    path = f"/projects/{client.project(project)}/policy"
    changes = policy_changes(Policy.from_dict(client.call("GET", path)), policy)
    if changes and not as_json:
        show_table(map(msgspec.structs.asdict, changes), ("place", "before", "after"), False)
    warn(policy_warnings(policy, data))
    applies = bool(changes) and not dry_run
    if applies:
        client.call("PUT", path, body=data)
    elif changes:
        _try(client, path, data)
    if notice := notice_for_0_1(policy.document()):
        print(notice, file=sys.stderr)
    if as_json:
        show_json({"applied": applies, "changes": changes})
    else:
        print("Applied." if applies else "Not applied." if changes else "Nothing changes.")


@app.command()
def show(project: Project = None, as_json: AsJson = False) -> None:
    """Show the policy in force.

    What --json prints can be applied again.
    """
    client = Client()
    document = client.call("GET", f"/projects/{client.project(project)}/policy")
    _show(Policy.from_dict(document), as_json)


@app.command()
def docs(
    file: Annotated[
        Path | None, typer.Argument(help="A policy file to use in place of the server's.")
    ] = None,
    project: Project = None,
    as_json: AsJson = False,
) -> None:
    """Print a page on your limits, for your customers.

    It is Markdown, and has every limit, cap and error code in force.
    """
    if file is None:
        client = Client()
        page = client.call("GET", f"/projects/{client.project(project)}/limits")
    else:
        try:  # Only now, because the page reads its bounds from every module of the server.
            from tidegate._server.features.limits.page import limits_page
            from tidegate._server.settings import load_settings
        except ModuleNotFoundError as missing:
            raise extra_missing("The limits page", "server") from missing
        page = limits_page(Policy.load(file), load_settings())
    if as_json:
        show_json(page)
    else:
        print(as_markdown(page), end="")


app.command()(replay)


def _try(client: Client, path: str, data: bytes) -> None:
    """Raises the error that applying the policy would."""
    try:
        client.call("POST", f"{path}/dry-run", body=data)
    except TidegateError as error:
        if error.code != "NOT_FOUND":  # The project was found a moment ago, so it is the route.
            raise
        warn(["This server has no dry run, so it may still refuse the policy. Upgrade it."])


def _show(policy: Policy, as_json: bool) -> None:
    document = policy.document()
    if as_json:
        show_json(document)
        return
    plans = [
        plan | {f"per_{scope}": rates_text(plan["limits"], scope) for scope in ("key", "tenant")}
        for plan in plan_summaries(policy)
    ]
    quotas = ("quotas",) if any(plan["quotas"] for plan in plans) else ()
    show_table(plans, ("name", "per_key", "per_tenant", *quotas, "caps", "workflows"), False)
    print(f"\nPer address: {rates_text(document['default']['ip'])}")
    if policy.refund_on:
        print(f"Refunded on: {', '.join(map(str, policy.refund_on))}")
    if policy.units:
        print(f"Units: {', '.join(policy.units)}")
    if routes := [{"route": key} | fields for key, fields in document["routes"].items()]:
        print()
        columns = (
            "route",
            "cost",
            "amounts",
            "limits",
            "ip",
            "refund_on",
            "on_failure",
            "exempt",
            "public",
        )
        show_table(routes, columns, False)
