"""`tidegate outbox`: the relay from a vendor's database to the server."""

from tidegate._cli.outbox.commands import app

__all__ = ["app"]
