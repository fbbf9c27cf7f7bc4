"""Mistakes that are refused before any request meets them."""

import asyncio

import pytest
from fastapi import FastAPI
from flask import Blueprint, Flask

from tidegate import Policy, TidegateError, flask
from tidegate.fastapi import install, throttle


def rates(count):
    return "; ".join(f"9/{seconds}s" for seconds in range(1, count + 1))


def test_throttles_that_pass_eight_limits_together_are_refused_as_they_are_written():
    five = throttle(rates(5))(lambda: None)
    throttle(rates(8), per="key")(five)
    with pytest.raises(TidegateError, match="1 to 8 limits, not 9"):
        throttle("9/hour; 9/day; 9/week; 9/month")(five)


@pytest.mark.parametrize(
    ("count", "per", "ending"),
    [(6, "ip", "complete"), (7, "ip", "failed"), (4, "key", "complete"), (5, "key", "failed")],
)
async def test_a_throttle_that_does_not_fit_the_policy_stops_start_up(count, per, ending):
    app, inbox, outbox = FastAPI(), asyncio.Queue(), asyncio.Queue()
    policy = {"plans": {"gold": {"limits": "1/m; 9/h"}}, "routes": {"GET /a/{x}": {"ip": "9/day"}}}
    install(app, policy=Policy.from_dict(policy))
    app.get("/a/{id}")(throttle(rates(count), per=per)(lambda: None))
    for event in ("startup", "shutdown"):
        inbox.put_nowait({"type": f"lifespan.{event}"})
    await app({"type": "lifespan"}, inbox.get, outbox.put)
    message = outbox.get_nowait()
    assert message["type"] == f"lifespan.startup.{ending}"
    assert ("GET /a/{id}" in message.get("message", "")) == (ending == "failed")


@pytest.mark.parametrize("extension_first", [True, False])
def test_flask_refuses_such_a_throttle_at_set_up(extension_first):
    def set_up(count):
        app, shop = Flask(__name__), Blueprint("shop", __name__)
        shop.get("/<id>", endpoint="item")(flask.throttle(rates(count))(lambda: None))
        policy = Policy.from_dict({"routes": {"GET /a/{x}": {"ip": "9/day"}}})
        if extension_first:
            flask.Tidegate(app, policy=policy)
        app.register_blueprint(shop, url_prefix="/a")
        if not extension_first:
            flask.Tidegate(app, policy=policy)

    set_up(6)
    with pytest.raises(TidegateError, match=r"GET /a/\{id\}"):
        set_up(7)


def test_a_json_policy_may_not_repeat_a_key(tmp_path):
    file = tmp_path / "policy.json"
    file.write_text('{"routes": {"/a": {"ip": "1/s"}, "/\\u0061": {}}}')
    with pytest.raises(TidegateError, match="'/a' twice"):
        Policy.load(file)
