"""Writes the server's log, as text or as one JSON object a line."""

import logging
import re
from datetime import UTC, datetime
from typing import Literal

import msgspec

LogFormat = Literal["text", "json"]

# Tidegate logs no secret itself. This catches one in a dependency's message or in a traceback.
_SECRET = re.compile(
    r"((?:krsk|tg_live|tg_test|tg_run|whsec)_|[?&](?:token|\w*password)=)[^\s'\"&\\]+"
    r"|(://[^\s:/@]*:)[^\s/]+(?=@)"
)


class _Text(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return _hide_secrets(super().format(record))


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC),
            "level": record.levelname.lower(),
            "logger": record.name,
            "pid": record.process,
            "message": _hide_secrets(record.getMessage()),
        }
        if record.exc_info:
            line["exception"] = _hide_secrets(self.formatException(record.exc_info))
        return msgspec.json.encode(line).decode()


def formatter(log_format: LogFormat) -> logging.Formatter:
    return _Json() if log_format == "json" else _Text("%(asctime)s %(levelname)s %(message)s")


def configure_logging(log_format: LogFormat) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(formatter(log_format))
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    logging.getLogger("tidegate").setLevel(logging.INFO)


def _hide_secrets(text: str) -> str:
    return _SECRET.sub(r"\1\2[hidden]", text).encode(errors="backslashreplace").decode()
