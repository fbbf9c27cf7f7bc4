import assert from "node:assert/strict";
import { execFile } from "node:child_process";
import { randomUUID } from "node:crypto";
import http from "node:http";
import { test } from "node:test";
import { promisify } from "node:util";
import { LocalCounters, MAX_COUNTERS } from "../dist/esm/local/counters.js";
import { MAX_PASSES, MAX_PASSES_PER_KEY } from "../dist/esm/requests/recent-passes.js";
import { RecentPasses } from "../dist/esm/requests/recent-passes.js";
import { eventually, listen, newProject, newRelay, skipTime } from "./support.js";

const project = await newProject();
const state = ({ allowed, metered }) => ({ allowed, metered });

for (const onFailure of ["open", "closed"]) {
  test(`a frozen server costs one time-out, and ${onFailure} answers until it is back`, async (t) => {
    const [relay, skip, key] = [await newRelay(t), skipTime(t), randomUUID()];
    const tidegate = project.client({ url: relay.url, onFailure, timeoutMs: 300 });
    const unmetered = { allowed: onFailure === "open", metered: false };
    relay.mode = "frozen";
    for (let turn = 0; turn < 3; turn++) {
      assert.deepEqual(state(await tidegate.check("1/day", { key })), unmetered);
    }
    assert.deepEqual(state((await tidegate.reserve("1/day", { key })).verdict), unmetered);
    assert.equal(await tidegate.reset("1/day", { key }), false);
    await assert.rejects(tidegate.verifyKey("any"), { code: "LIMITER_UNAVAILABLE" });
    assert.equal(tidegate.sent.length, 1);
    const { metering, uncountedCalls } = tidegate.health();
    assert.deepEqual([metering, uncountedCalls, tidegate.logged.length], ["unmetered", 4, 1]);
    assert.match(tidegate.logged[0], /no reply in 300 ms/);

    relay.mode = "up";
    await eventually(async () => (skip(5_000), (await tidegate.check("1/day", { key })).metered));
    assert.equal(tidegate.health().lostAt, null);
  });
}

test("a check whose reply is lost is not sent again, and does not start an outage", async (t) => {
  const [relay, key] = [await newRelay(t), randomUUID()];
  const tidegate = project.client({ url: relay.url });
  await tidegate.check("9/day", { key });
  relay.mode = "lossy";
  assert.equal((await tidegate.check("9/day", { key })).metered, false);
  relay.mode = "up";
  assert.equal((await tidegate.check("9/day", { key })).limits[0].remaining, 6);
});

test("an ending that an outage swallowed is sent again, as is a doubtful reserve's", async (t) => {
  const [relay, skip, key] = [await newRelay(t), skipTime(t), randomUUID()];
  const tidegate = project.client({ url: relay.url, onFailure: "closed" });
  const limits = ["9/day", "2 concurrent"];
  const reserve = () => tidegate.reserve(limits, { key, leaseMs: 600_000 });
  const peek = async () => {
    const verdict = await project.client().check(limits, { key, cost: 0 });
    return verdict.limits.map((limit) => limit.remaining);
  };
  const held = await reserve();
  relay.mode = "lossy";
  assert.equal((await reserve()).allowed, false);
  relay.mode = "down";
  assert.equal(await held.settle(), false);
  assert.deepEqual(await peek(), [7, 0]);
  relay.mode = "up";
  await eventually(() => (skip(5_000), tidegate.health().metering), "metered");
  await eventually(peek, [8, 2]);
});

test("a blocked event loop is not taken for an outage", async () => {
  const answer = { verdicts: [{ allowed: true, metered: true, limits: [], retry_after_ms: null }] };
  const fetch = async () => {
    await null;
    Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 150);
    await new Promise((resolve) => setTimeout(resolve));
    return Response.json(answer);
  };
  const verdict = await project.client({ fetch, timeoutMs: 100 }).check("1/day", { key: "k" });
  assert.equal(verdict.metered, true);
});

test("whatever is not Tidegate's answer is an outage, and no redirect is followed", async (t) => {
  const busy = JSON.stringify({ code: "SERVER_BUSY", message: "", details: {} });
  const replies = [
    [200, "<html>"],
    [200, "{}"],
    [404, "Not found"],
    [307, ""],
    [503, busy],
  ];
  for (const [status, body] of replies) {
    let calls = 0;
    const server = http.createServer((_, response) => {
      calls++;
      response.writeHead(status, { location: "/elsewhere" }).end(body);
    });
    const tidegate = project.client({ url: await listen(t, server) });
    const verdict = await tidegate.check("1/day", { key: "k" });
    assert.deepEqual([state(verdict), calls], [{ allowed: true, metered: false }, 1]);
  }
});

test("the client's onFailure answers when the server's counter store has failed", async () => {
  const fetch = async () => Response.json({ verdicts: [{ allowed: true, metered: false }] });
  const tidegate = project.client({ fetch, onFailure: "closed" });
  const verdict = await tidegate.check(["1/day", { rate: "1/day", scope: "tenant" }], { key: "k" });
  assert.deepEqual([verdict.allowed, verdict.skipped], [false, ["tenant-1.1d"]]);
  assert.equal(tidegate.health().metering, "unmetered");
});

test("a wrong secret key or project is a loud error, and is tried again later", async (t) => {
  const skip = skipTime(t);
  for (const [code, options] of [
    ["UNAUTHENTICATED", { secretKey: "krsk_wrong" }],
    ["NOT_FOUND", { projectId: randomUUID() }],
  ]) {
    const tidegate = project.client(options);
    const fails = () =>
      assert.rejects(tidegate.check("1/day", { key: "k" }), { name: "TidegateError", code });
    await Promise.all([fails(), fails()]);
    await fails();
    assert.deepEqual([tidegate.sent.length, tidegate.logged.length], [1, 1]);
    skip(5_000);
    await fails();
    assert.deepEqual([tidegate.sent.length, tidegate.health().metering], [2, "unmetered"]);
  }
});

test("an open reservation keeps no process alive", async () => {
  const script = `
    import { Tidegate } from "tidegate";
    const options = { key: "k", leaseMs: 3_600_000 };
    globalThis.held = await new Tidegate({ timeoutMs: 600_000 }).reserve("1 concurrent", options);
    console.log(held.verdict.metered);`;
  const { TEST_URL: TIDEGATE_URL, TEST_ADMIN_KEY: TIDEGATE_SECRET_KEY } = process.env;
  const env = { TIDEGATE_URL, TIDEGATE_SECRET_KEY, TIDEGATE_PROJECT_ID: project.id };
  const command = ["--input-type=module", "--eval", script];
  const { stdout } = await promisify(execFile)(process.execPath, command, { env, timeout: 60_000 });
  assert.equal(stdout, "true\n");
});

test("a pass is repeated only for as long as the server allowed", async (t) => {
  const [relay, skip] = [await newRelay(t), skipTime(t)];
  const tidegate = project.client({ url: relay.url });
  const soon = new Date(Date.now() + 120_000);
  const keys = [await project.newKey(), await project.newKey({}, { expires_at: soon })];
  const passes = async ({ key }) =>
    !(await tidegate.authorize({ method: "GET", path: "/", clientIp: "192.0.2.1", key })).refusal;
  assert.deepEqual(await Promise.all(keys.map(passes)), [true, true]);
  relay.mode = "down";
  for (const expected of [
    [true, true],
    [true, false],
    [false, false],
  ]) {
    assert.deepEqual(await Promise.all(keys.map(passes)), expected);
    skip(151_000);
  }
});

test("local counts from zero in an outage, and never on the server", async (t) => {
  const [relay, skip, key] = [await newRelay(t), skipTime(t), randomUUID()];
  const tidegate = project.client({ url: relay.url, onFailure: "local" });
  const check = async () => {
    const { allowed, metered, limits } = await tidegate.check("2/hour", { key });
    return [allowed, metered, limits[0].remaining].join();
  };
  assert.equal(await check(), "true,true,1");
  relay.mode = "down";
  const inOutage = [await check(), await check(), await check()];
  assert.deepEqual(inOutage, ["true,false,1", "true,false,0", "false,false,0"]);
  assert.match(tidegate.logged[0], /counted in this process only/);

  const reserve = async () => (await tidegate.reserve("1 concurrent", { key })).allowed;
  assert.equal(await reserve(), true);
  await eventually(() => (globalThis.gc(), reserve()));

  relay.mode = "up";
  await eventually(() => (skip(5_000), tidegate.health().metering), "metered");
  assert.equal(await check(), "true,true,0");
});

test("local counters are bounded, and those that exist still refuse", (t) => {
  t.mock.timers.enable({ apis: ["Date"] });
  const counters = new LocalCounters();
  const limits = [{ id: "a", limit: 1, window_ms: 9_000, algorithm: "sliding", scope: "key" }];
  const passes = (key) => counters.check({ limits, key }, 1).allowed;
  for (let n = 0; n < MAX_COUNTERS; n++) passes(n);
  assert.deepEqual([0, "new", "new"].map(passes), [false, true, true]);
  t.mock.timers.tick(9_000);
  assert.deepEqual([0, "new", "new"].map(passes), [true, true, false]);
});

test("under local, a repeated pass is held to its caller's and its address's limits", async (t) => {
  const own = await newProject({
    default: { limits: ["2/hour", "1 concurrent"], quotas: ["100/month"] },
    routes: {
      "GET /login": { public: true, ip: "1/hour", on_failure: "local" },
      "GET /open": { on_failure: "open" },
    },
  });
  const relay = await newRelay(t);
  const [local, open] = ["local", "open"].map((onFailure) =>
    own.client({ url: relay.url, onFailure }),
  );
  const [one, other] = [(await own.newKey()).key, (await own.newKey()).key];
  const ask = async ([tidegate, path, key, host = 1]) => {
    const request = { method: "GET", path, key, clientIp: `192.0.2.${host}` };
    const { refusal, settlement } = await tidegate.authorize(request);
    await settlement?.end(200);
    return refusal ? `${refusal.status} ${refusal.body.details.scope}` : "pass";
  };
  const [a, b, free] = [
    [local, "/a", one],
    [local, "/b", one],
    [local, "/open", other],
  ];
  const [ofOther, login] = [
    [local, "/a", other],
    [open, "/login", ""],
  ];
  for (const each of [a, b, free, ofOther, login]) assert.equal(await ask(each), "pass");
  relay.mode = "down";
  for (const each of [a, b, ofOther, free, free, free, login, [...login, 2]]) {
    assert.equal(await ask(each), "pass");
  }
  const refused = [await ask(a), await ask(login), await ask([local, "/a", "unknown"])];
  assert.deepEqual(refused, ["429 key", "429 ip", "503 undefined"]);
});

test("one caller's broken text does not fail the others in its batch", async () => {
  const [tidegate, { key }] = [project.client(), await project.newKey()];
  const ask = (key) => tidegate.authorize({ method: "GET", path: "/", clientIp: "192.0.2.1", key });
  const decisions = await Promise.all([key, "\ud800", "\\ud800", "\\\udc00"].map(ask));
  assert.deepEqual(
    decisions.map(({ refusal }) => refusal?.status),
    [undefined, 401, 401, 401],
  );
});

test("a failed database repeats passes, and does not stop checks", async () => {
  let hasFailed = false;
  const failure = { code: "DATABASE_UNAVAILABLE", message: "", details: {} };
  const fetch = async (url, init) => {
    if (!hasFailed || !url.includes("/authorize")) return globalThis.fetch(url, init);
    if (JSON.parse(init.body).wait) return Response.json(failure, { status: 503 });
    return Response.json({ replies: [{ cold: true }] });
  };
  const [tidegate, { key }] = [project.client({ fetch }), await project.newKey()];
  const ask = (path) => tidegate.authorize({ method: "GET", path, clientIp: "192.0.2.1", key });
  await ask("/seen");
  hasFailed = true;
  const [seen, unseen] = [await ask("/seen"), await ask("/unseen")];
  assert.deepEqual([seen.refusal, seen.metered, unseen.refusal.status], [undefined, false, 503]);
  assert.equal((await tidegate.check("1/day", { key })).metered, true);
});

test("recent passes are bounded, and one caller can't push out another's", () => {
  const [passes, pass] = [new RecentPasses(), { caller: {}, until: Infinity }];
  passes.keep("quiet", "GET /", pass);
  for (let n = 0; n <= MAX_PASSES; n++) passes.keep("busy", `GET /${n}`, pass);
  for (let n = 0; n <= MAX_PASSES; n++) passes.keep(`made-up ${n}`, "GET /open", { until: 0 });
  assert.ok(passes.find("quiet", "GET /") && passes.find("busy", `GET /${MAX_PASSES}`));
  assert.ok(!passes.find("busy", `GET /${MAX_PASSES - MAX_PASSES_PER_KEY}`));
  for (let n = 0; n < MAX_PASSES; n++) passes.keep(`key ${n}`, "GET /", pass);
  assert.ok(!passes.find("quiet", "GET /") && passes.find("key 0", "GET /"));
});
