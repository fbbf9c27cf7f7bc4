"""`tidegate policy replay`, which runs a policy over an access log."""

from tidegate._cli.replay.command import replay

__all__ = ["replay"]
