"""Defines `tidegate outbox`, which runs the relay and handles the events that it set aside."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from tidegate._cli.client import Client
from tidegate._cli.options import Yes, checked_id, confirm
from tidegate._cli.outbox.relay import Publisher, Relay
from tidegate._cli.outbox.store import URL_OPTION, OutboxStore
from tidegate._cli.output import AsJson, show_record, show_table
from tidegate._core.errors import invalid
from tidegate._server.logs import configure_logging

app = typer.Typer(help="Forward the events that your application emits.", no_args_is_help=True)

DatabaseUrl = Annotated[
    str,
    typer.Option(
        URL_OPTION,
        envvar="TIDEGATE_OUTBOX_DATABASE_URL",
        help="Your application's database, as postgresql://… or sqlite:///…",
    ),
]
EventIds = Annotated[list[str] | None, typer.Argument(help="The ids of refused events.")]
Every = Annotated[bool, typer.Option("--all", help="Choose every refused event, in place of ids.")]


@app.command()
def relay(
    database_url: DatabaseUrl,
    once: Annotated[bool, typer.Option("--once", help="Forward what is there, and exit.")] = False,
    as_json: AsJson = False,
) -> None:
    """Send committed events to the server, in order.

    It runs until it is stopped, and needs TIDEGATE_URL and TIDEGATE_SECRET_KEY.
    """
    configure_logging("text")
    with OutboxStore(database_url) as store:
        running = Relay(store, Publisher(Client()))
        with _stopped_by_signals(running):
            if once:
                running.run_once()
            else:
                running.run()
    show_record({"forwarded": running.forwarded, "refused": running.refused}, as_json)


@app.command()
def status(database_url: DatabaseUrl, as_json: AsJson = False) -> None:
    """Count the waiting events and the refused ones."""
    with OutboxStore(database_url) as store:
        show_record(store.status(), as_json)


@app.command()
def refused(database_url: DatabaseUrl, as_json: AsJson = False) -> None:
    """List the events that the server refused, and why."""
    with OutboxStore(database_url) as store:
        show_table(store.refused(), ["id", "tenant_id", "type", "refused_at", "refusal"], as_json)


@app.command()
def retry(
    database_url: DatabaseUrl, ids: EventIds = None, every: Every = False, as_json: AsJson = False
) -> None:
    """Let the relay send refused events again."""
    with OutboxStore(database_url) as store:
        show_record({"retried": store.retry(_chosen(ids, every))}, as_json)


@app.command()
def discard(
    database_url: DatabaseUrl,
    ids: EventIds = None,
    every: Every = False,
    yes: Yes = False,
    as_json: AsJson = False,
) -> None:
    """Delete refused events for good."""
    chosen = _chosen(ids, every)
    with OutboxStore(database_url) as store:
        confirm(f"delete {'every refused event' if every else 'these events'} for good", yes)
        show_record({"discarded": store.discard(chosen)}, as_json)


def _chosen(ids: list[str] | None, every: bool) -> list[str] | None:
    if bool(ids) == every:
        raise invalid("ids", "give either the events' ids or --all")
    return [checked_id(each, "ids").lower() for each in ids] if ids else None


@contextmanager
def _stopped_by_signals(running: Relay) -> Iterator[None]:
    """Stops the relay after its request in flight. A second signal ends the process at once."""

    def stop(number: int, _: object) -> None:
        running.stopping = True
        signal.signal(number, signal.SIG_DFL)

    before = {number: signal.signal(number, stop) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
