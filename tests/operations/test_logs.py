import json
import logging
import sys

import pytest

from tests.support.processes import wait_until
from tests.support.tidegate_server import Tidegate
from tidegate._core.api_keys import API_KEY_PREFIXES
from tidegate._core.credentials import new_key
from tidegate._server.features.workflows.service import TOKEN_PREFIX
from tidegate._server.logs import formatter


@pytest.mark.parametrize("log_format", ["text", "json"])
def test_secrets_in_a_message_or_a_traceback_are_hidden(log_format):
    secret = new_key("")
    places = ["krsk_%s", "'tg_live_%s'", "whsec_%s", "/run?a=1&token=%s", "redis://u:%s@host/0"]
    places += [f"{prefix}%s" for prefix in (TOKEN_PREFIX, *API_KEY_PREFIXES.values())]
    message = " \ud800 ".join(place % secret for place in places)
    try:
        raise ValueError(message)
    except ValueError:
        record = logging.makeLogRecord({"msg": message, "exc_info": sys.exc_info()})
    record.levelname = "ERROR"
    line = formatter(log_format).format(record)
    assert secret not in line
    assert line.count("[hidden]") == 2 * len(places) and "@host/0" in line


def test_with_json_on_every_line_is_an_object(tmp_path, redis):
    redis.kill()
    url = redis.url.replace("://", "://:hunter2@")
    with Tidegate(tmp_path, log_format="json", redis_url=url) as server:
        wait_until(lambda: "Metering is off" in server.output())
        server.stop()
    lines = [json.loads(line) for line in server.output().splitlines()]
    assert [line["level"] for line in lines] == ["info", "warning"]
    assert list(lines[0]) == ["time", "level", "logger", "pid", "message"]
    key = (tmp_path / "data/secret-key").read_text().strip()
    assert key not in server.output() and "hunter2" not in server.output()
