"""The `tidegate` command."""

import gc
import sys
from collections.abc import Callable

from tidegate._core.errors import TidegateError, extra_missing


def main() -> None:
    try:
        _load()(prog_name="tidegate")
    except TidegateError as error:
        is_local = error.code == "DATABASE_UNAVAILABLE" and error.__cause__ is not None
        advice = " Check TIDEGATE_DATABASE_URL or TIDEGATE_DATA_DIR." if is_local else ""
        sys.exit(f"tidegate: {error}{advice}")


def _load() -> Callable[..., object]:
    # What imports make lives for good, so looking through it for garbage only delays the command.
    gc.disable()
    try:
        from tidegate._cli.commands import command_line

        return command_line(*sys.argv[1:2])
    except ModuleNotFoundError as missing:
        raise extra_missing("The tidegate command", "server") from missing
    finally:
        gc.freeze()
        gc.enable()
