"""What a user gives for a webhook or a run is what its receiver gets, on both databases."""

import asyncio

from multidict import CIMultiDict

from tests.support.cli import invoke

DATA = [
    '{"amount": 1.000000000000000001}',
    '{"z": 1, "a": 2, "z": 3}',
    "[1.10, 1E2, -0, -0.0, 1e400, 1e-400, 123456789012345678901234567890]",
    "9" * 5_000,
    '"\\u00e9 é \\/ \\u0000 \\ud83d\\ude00 \u2028"',
    '{\r\n\t"indented" : [ ]\n}',
    "null",
]
# The escapes are those of a signed URL, whose receiver compares them as text.
TARGET = "/in/a%2fb/%7Eme;v=%41?sp=%2Ftriggers%2Frun&sig=a%2Bb%3D&q=a+b%20c&empty=&flag"


def data_of(arrival):
    return arrival.body.decode().partition('"data":')[2][:-1]


async def test_an_event_s_data_reaches_webhooks_runs_and_the_ledger(
    node, acme, target, monkeypatch
):
    await node.ok("POST", "/v1/webhooks", {"tenant_id": acme.id, "url": f"{target.url}/hook"})
    await acme.workflow("/run", event_types=["paid"])
    events = [f'{{"data": {data} , "tenant_id": "{acme.id}", "type": "paid"}}' for data in DATA]
    for event in events:
        await node.ok("POST", "/v1/events", data=event.encode())
    await node.ok("POST", "/v1/events/batch", data=f'{{"events": [{",".join(events)}]}}'.encode())
    monkeypatch.setenv("TIDEGATE_URL", node.url)
    monkeypatch.setenv("TIDEGATE_SECRET_KEY", node.workspace.secret_key)
    await asyncio.to_thread(invoke, ["webhook", "publish", acme.id, "paid", DATA[2]])

    expected = [*DATA, *DATA, DATA[2]]
    assert [data_of(each) for each in await target.got(len(expected), "/hook")] == expected
    assert sorted(map(data_of, await target.got(len(expected), "/run"))) == sorted(expected)
    ledger = (await node.call("GET", "/v1/events?type=paid")).body.decode()
    assert [ledger.count(f'"data":{data}}}') for data in DATA] == [2, 2, 3, 2, 2, 2, 2]


async def test_a_url_is_called_as_it_was_written(node, acme, target):
    await node.ok("POST", "/v1/webhooks", {"tenant_id": acme.id, "url": target.url + TARGET})
    await acme.publish()
    await acme.start(await acme.workflow(TARGET))
    await acme.send(await acme.workflow(TARGET, mode="sync"))
    assert [each.target for each in await target.got(3, "/in/a/b/~me;v=A")] == [TARGET] * 3

    await acme.start(await acme.workflow("/é?q=100%&r={é}#fragment"))
    [arrival] = await target.got(1, "/é")
    assert arrival.target == "/%C3%A9?q=100%25&r=%7B%C3%A9%7D"


async def test_a_run_s_input_keeps_its_bytes_and_every_encoding(node, acme, target, monkeypatch):
    body, workflow = bytes(range(256)), await acme.workflow()
    headers = CIMultiDict({"X-API-Key": acme.key, "Content-Type": 'a/b; C="d"'})
    headers.extend([("Content-Encoding", "first"), ("Content-Encoding", "second")])
    async with node.http.post(f"/runflow/run/{workflow['id']}", data=body, headers=headers):
        [arrival] = await target.got(1)
    assert (arrival.body, arrival.headers["Content-Type"]) == (body, 'a/b; C="d"')
    assert arrival.headers["Content-Encoding"] == "first, second"

    monkeypatch.setenv("TIDEGATE_URL", node.url)
    monkeypatch.setenv("TIDEGATE_SECRET_KEY", node.workspace.secret_key)
    await asyncio.to_thread(invoke, ["run", "start", workflow["id"], DATA[2]])
    assert (await target.got(2))[1].body == DATA[2].encode()
