"""The options of `tidegate policy replay`, and its report as tables."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import DownloadColumn, Progress

from tidegate._cli.output import AsJson, show_json, show_table, warn
from tidegate._cli.replay.formats import Fields
from tidegate._cli.replay.gaps import counted
from tidegate._cli.replay.logs import STANDARD_INPUT, Logs, total_bytes
from tidegate._cli.replay.run import replay_logs
from tidegate._core.addresses import parse_networks
from tidegate._core.errors import TidegateError, invalid
from tidegate._core.policy import Policy

_CALLERS_IN_A_TABLE, _CALLERS_IN_JSON = 20, 1_000
_CALLER_COLUMNS = ("tenant", "key", "plan", "address")


def _field(meaning: str) -> Any:
    return typer.Option(metavar="FIELD", help=meaning)


def replay(
    policy: Annotated[Path, typer.Argument(help="The TOML or JSON policy to try.")],
    logs: Annotated[
        list[str] | None,
        typer.Argument(help="Access logs, plain or gzipped. With none, or -, standard input."),
    ] = None,
    against: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="The policy in force, to show who would be newly refused."
        ),
    ] = None,
    key_field: Annotated[
        str | None,
        _field(
            "The field with the API key. In JSON, give a name such as request.headers.X-Api-Key. "
            "In the combined format, give remote_user, extra.1 for the first value after the user "
            "agent, or the NAME of a NAME=value there. In either, query.NAME reads the URL."
        ),
    ] = None,
    tenant_field: Annotated[str | None, _field("The field with the tenant.")] = None,
    plan_field: Annotated[str | None, _field("The field with the plan.")] = None,
    ip_field: Annotated[
        str | None, _field("The field with the client's address, or X-Forwarded-For.")
    ] = None,
    time_field: Annotated[str | None, _field("The field with the time, in JSON.")] = None,
    method_field: Annotated[str | None, _field("The field with the method, in JSON.")] = None,
    path_field: Annotated[str | None, _field("The field with the path, in JSON.")] = None,
    status_field: Annotated[str | None, _field("The field with the status, in JSON.")] = None,
    assume_plan: Annotated[
        str | None, typer.Option(help="The plan of callers whose lines name none.")
    ] = None,
    trusted_proxies: Annotated[
        str,
        typer.Option(help="Your proxies' addresses or ranges, with commas, to skip in --ip-field."),
    ] = "",
    top: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=10**9,
            metavar="N",
            help="How many callers to list. Default: 20, or 1,000 in JSON.",
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show whom a policy would have refused.

    It replays access logs, in JSON or the combined format, and needs no server. The options that
    end in -field say where in a line to find each value.
    """
    tried, other = Policy.load(policy), None if against is None else Policy.load(against)
    names = _distinct(logs or [])
    try:
        proxies = parse_networks(trusted_proxies.split(","))
    except ValueError as problem:
        raise invalid("--trusted-proxies", str(problem)) from None
    try:
        tried._plan_name(assume_plan)
    except TidegateError as error:
        raise invalid("--assume-plan", error.details["fieldErrors"]["plan"][0]) from None
    caller_fields = key_field, tenant_field, plan_field, ip_field
    fields = Fields(*caller_fields, time_field, method_field, path_field, status_field)
    with _progress(total_bytes(names)) as advance:
        report = replay_logs(
            tried,
            Logs(names, fields, advance),
            against=other,
            trusted_proxies=proxies,
            assumed_plan=assume_plan,
            most_callers=top or (_CALLERS_IN_JSON if as_json else _CALLERS_IN_A_TABLE),
        )
    if as_json:
        show_json(report)
        if report["unreadable"]:
            warn([f"{counted(report['unreadable'], 'line')} could not be read."])
    else:
        _show(report, against)
    warn(report["warnings"])


def _distinct(names: list[str]) -> list[str]:
    """Overlapping patterns may name a file twice, and each request would then count twice."""
    if not names and sys.stdin.isatty():
        raise invalid("log", "is missing; name a file, or send one through a pipe")
    by_file = {name if name == STANDARD_INPUT else Path(name).resolve(): name for name in names}
    return list(by_file.values()) or [STANDARD_INPUT]


@contextmanager
def _progress(total: int | None) -> Iterator[Callable[[int], None]]:
    console = Console(stderr=True)
    columns = *Progress.get_default_columns(), DownloadColumn()
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        yield partial(bar.advance, bar.add_task("Replaying", total=total))


def _show(report: dict[str, Any], against: Path | None) -> None:
    span = f" from {report['from']} to {report['to']}"
    print(f"Replayed {counted(report['requests'], 'request')}{span}.")
    print(f"Refused: {report['refused']:,}, from {counted(report['refused_callers'], 'caller')}.")
    if bad := report["first_unreadable"]:
        print(f"Unreadable: {counted(report['unreadable'], 'line')}.", end=" ")
        print(f"Line {bad['line']} of {bad['file']} {bad['problem']}:\n  {bad['text']!r}")
    limits = [
        row | {"limit": row["id"], "peak": f"{row['peak']} ({row['peak_percent'] or 0}%)"}
        for row in report["limits"]
    ]
    overage = ["overage"] * any(row["overage"] for row in limits)
    _section(limits, ("limit", "scope", "rate", "refused", *overage, "peak", "peak_by", "peak_at"))
    routes = [row | {"route": row["route"] or "(any other)"} for row in report["routes"]]
    _section(routes, ("route", "requests", "refused"))
    _callers(report["callers"], report["refused_callers"], "refused", "first_refused_at")
    if changes := report["against"]:
        count = changes["newly_refused_callers"]
        print(f"\nAgainst {against}, which refuses {changes['refused']:,}:")
        print(f"Newly refused: {changes['newly_refused']:,}, from {counted(count, 'caller')}.")
        print(f"No longer refused: {changes['no_longer_refused']:,}.")
        _callers(changes["callers"], count, "newly_refused", "refused_before")
    print("\nWhat the log can't tell:")
    for note in report["unknown"]:
        print(f"- {note}")


def _callers(rows: list[dict[str, Any]], total: int, *counts: str) -> None:
    names = [name for name in _CALLER_COLUMNS if any(row[name] for row in rows)]
    _section(rows, (*names, *counts, "limits"))
    if total > len(rows):
        print(f"… and {total - len(rows):,} more. Use --top to see them.")


def _section(rows: list[dict[str, Any]], columns: tuple[str, ...]) -> None:
    if rows:
        print()
        show_table(rows, columns, False)
