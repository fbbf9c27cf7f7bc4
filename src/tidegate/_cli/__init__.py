"""The `tidegate` command."""

import sys

from tidegate._core.errors import TidegateError, extra_missing


def main() -> None:
    try:
        try:
            from tidegate._cli.commands import app
        except ModuleNotFoundError as missing:
            raise extra_missing("The tidegate command", "server") from missing
        app(prog_name="tidegate")
    except TidegateError as error:
        is_local = error.code == "DATABASE_UNAVAILABLE" and error.__cause__ is not None
        advice = " Check TIDEGATE_DATABASE_URL or TIDEGATE_DATA_DIR." if is_local else ""
        sys.exit(f"tidegate: {error}{advice}")
