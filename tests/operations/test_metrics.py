import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import urllib3
from prometheus_client.parser import text_string_to_metric_families

from tests.support.checks import check_body
from tests.support.node import Node
from tests.support.processes import eventually, program, wait_until
from tests.support.receiver import Receiver
from tests.support.tidegate_server import Tidegate, create_workspace
from tests.webhooks.vendor import Vendor
from tests.workflows.customer import MINUTE, Customer, serve
from tidegate._server import app

RULES = Path(__file__).parents[2] / "deploy/prometheus"


def samples(text):
    """Values by name and labels, as in `verdicts_total allowed true`."""
    return {
        " ".join([sample.name.removeprefix("tidegate_"), *sample.labels.values()]): sample.value
        for family in text_string_to_metric_families(text.decode())
        for sample in family.samples
    }


async def scrape(node):
    return (await node.call("GET", "/metrics", key="s3cret")).body


async def test_metrics_need_their_own_token(tmp_path):
    async with Node(tmp_path) as node:
        assert (await node.call("GET", "/metrics")).error == (404, "NOT_FOUND")
    async with Node(tmp_path, metrics_token="s3cret") as node:
        for key in (None, "s3cre", "é", node.workspace.secret_key):
            assert (await node.call("GET", "/metrics", key=key)).error == (401, "UNAUTHENTICATED")


async def test_verdicts_latency_and_metering(tmp_path, redis):
    settings = {"redis_url": redis.url, "store_timeout_ms": 10_000, "metrics_token": "s3cret"}
    async with Node(tmp_path, **settings) as node:
        before = samples(await scrape(node))
        checks = [check_body()] * 7 + [check_body(cost=0)]
        await node.call("POST", "/v1/ratelimit/batch", {"checks": checks})
        redis.kill()
        await node.call("POST", "/v1/ratelimit/check", check_body())
        after = samples(await scrape(node))
    assert before.keys() == after.keys()
    changed = {name: v for name, v in after.items() if v != before[name] and "seconds" not in name}
    assert changed == {
        "verdicts_total true allowed": 5,
        "verdicts_total true denied": 2,
        "verdicts_total true peeked": 1,
        "verdicts_total false allowed": 1,
        "uncounted_calls_total": 1,
        "metering": 0,
    }
    assert after["check_seconds_count"] == after["check_seconds_bucket +Inf"] == 9
    assert after["check_seconds_sum"] > 0


async def test_metering_reads_1_again_on_a_worker_with_no_checks(tmp_path, redis, monkeypatch):
    async def metering():
        return samples(await scrape(node))["metering"]

    monkeypatch.setattr(app, "COOLDOWN_SECONDS", 0.02)
    redis.kill()
    async with Node(tmp_path, redis_url=redis.url, metrics_token="s3cret") as node:
        assert await metering() == 0
        redis.start()
        await eventually(metering)
        assert samples(await scrape(node))["uncounted_calls_total"] == 0


async def test_gauges_from_the_database(tmp_path, clock, database_url):
    settings = {"database_url": database_url, "metrics_token": "s3cret"}
    async with Receiver() as receiver, Vendor(tmp_path, clock, receiver, **settings) as vendor:
        webhook = await vendor.register()
        await vendor.publish()
        await vendor.until(webhook, pending=0)
        receiver.answers["/"] = 410
        for _ in range(2):
            clock.advance(30_000)
            await vendor.publish()
        await vendor.until(webhook, circuit="open")
        customer = await Customer.of(vendor, receiver, workflows={"async": "1/minute"})
        workflow = await customer.workflow("/run", on_limit="defer")
        await customer.ended(await customer.start(workflow))
        await customer.start(workflow)
        text = await scrape(vendor)
    assert {name: value for name, value in samples(text).items() if value and "runs" in name} == {
        "runs_unfinished waiting": 1,
        "runs_recent queued": 1,
        "runs_recent succeeded": 1,
    }
    assert {name: value for name, value in samples(text).items() if "webhook" in name} == {
        "webhooks_behind open": 1,
        "webhook_backlog open": 2,
        "webhook_backlog_age_seconds open": 30,
        "webhooks_behind closed": 0,
        "webhook_backlog closed": 0,
        "webhook_backlog_age_seconds closed": 0,
    }
    subprocess.run([program("promtool"), "check", "metrics"], input=text, check=True)
    alerted_on = set(re.findall(r"\btidegate_(\w+)", (RULES / "alerts.yaml").read_text()))
    assert alerted_on <= {name.split()[0] for name in samples(text)}


async def test_a_line_of_deferred_runs_that_moves_up_adds_one_denial(tmp_path, clock):
    async def verdicts():
        found = samples(await scrape(node))
        return [found[f"verdicts_total true {outcome}"] for outcome in ("allowed", "denied")]

    async with Receiver() as target, serve(tmp_path, clock, None, metrics_token="s3cret") as node:
        customer = await Customer.of(node, target, workflows={"async": "2/minute"})
        workflow = await customer.workflow(on_limit="defer")
        for _ in range(8):
            await customer.start(workflow)
        await customer.settled()
        allowed, denied = await verdicts()
        clock.advance(MINUTE)
        await target.got(4)
        assert await verdicts() == [allowed + 2, denied + 1]


@pytest.mark.slow
def test_any_worker_reports_for_all(tmp_path, redis):
    secret_key = create_workspace(tmp_path)["secret_key"]
    settings = {"redis_url": redis.url, "store_timeout_ms": 10_000, "metrics_token": "s3cret"}
    with Tidegate(tmp_path, "--workers", 2, **settings) as server, ThreadPoolExecutor(8) as pool:

        def call(method, path, key, **options):
            headers = {"Authorization": f"Bearer {key}", "Connection": "close"}
            return urllib3.request(
                method, server.url + path, headers=headers, timeout=60, **options
            )

        def check(_):
            return call("POST", "/v1/ratelimit/check", secret_key, json=check_body())

        def total(_=None):
            return samples(call("GET", "/metrics", "s3cret").data)["check_seconds_count"]

        def workers_with_checks():
            return sum(client["cmd"].startswith("eval") for client in redis.call("CLIENT LIST"))

        sent = []
        wait_until(lambda: sent.extend(pool.map(check, range(40))) or workers_with_checks() == 2)
        wait_until(lambda: set(pool.map(total, range(16))) == {len(sent)})
        assert server.stop() == 0


def test_promtool_accepts_the_alert_rules():
    subprocess.run([program("promtool"), "check", "rules", RULES / "alerts.yaml"], check=True)
    subprocess.run([program("promtool"), "test", "rules", RULES / "alerts.test.yaml"], check=True)
