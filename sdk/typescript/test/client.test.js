import assert from "node:assert/strict";
import { randomUUID } from "node:crypto";
import http from "node:http";
import { buffer } from "node:stream/consumers";
import { test } from "node:test";
import { Tidegate, TidegateError, verifyWebhook } from "tidegate";
import { compileLimits } from "../dist/esm/limits.js";
import { admin, eventually, listen, newProject, signal } from "./support.js";

const project = await newProject({ default: { limits: "3/hour" } });
const subject = () => ({ key: randomUUID(), tenant: randomUUID() });
const remaining = (verdict) => verdict.limits.map((limit) => limit.remaining);
const invalidAt = (place) => (error) => {
  assert.ok(error instanceof TidegateError);
  assert.deepEqual(Object.keys(error.details.fieldErrors), [place]);
  return true;
};

test("a check charges all of its limits or none, and a reset forgets them", async () => {
  const [tidegate, who] = [project.client(), subject()];
  const limits = ["2/hour", { rate: "10/day", scope: "tenant" }];
  assert.deepEqual(remaining(await tidegate.check(limits, { ...who, cost: 2 })), [0, 8]);
  const denied = await tidegate.check(limits, who);
  assert.deepEqual([denied.allowed, denied.metered, denied.deniedBy], [false, true, "key-2.1h"]);
  assert.deepEqual(remaining(denied), [0, 8]);
  assert.ok(denied.retryAfterMs > 3_000_000);
  assert.equal(await tidegate.reset(limits, who), true);
  assert.deepEqual(remaining(await tidegate.check(limits, { ...who, cost: 0 })), [2, 10]);
});

test("a verdict's headers are those that the server would write", async () => {
  const sets = [
    ["9/hour", "4/day", { rate: "1/day", shadow: true }, "50 tokens/hour"],
    ["50 tokens/hour", "70 tokens/day"],
    ["1/day burst 3", { id: "own", limit: 5, windowMs: 86_400_500, algorithm: "fixed" }],
    [{ rate: "1/day", shadow: true }],
    [
      { rate: "4/year", algorithm: "calendar" },
      { id: "own", limit: 9, algorithm: "calendar", period: "month", anchor: new Date(1e12) },
    ],
    ["2 concurrent", "5/hour"],
  ];
  for (const limits of sets) {
    const who = subject();
    const costs = limits.includes("2 concurrent") ? [0] : [0, 1, 2, 2, 0, 100];
    for (const cost of costs) {
      // The single route gives a verdict with its headers, and the client gets it without them.
      let expected;
      const fetch = async (url, init) => {
        if (url.endsWith("/ingest")) return globalThis.fetch(url, init);
        const [check] = JSON.parse(init.body).operations;
        const { headers, ...verdict } = await admin("POST", "/v1/ratelimit/check", check);
        expected = headers;
        return Response.json({ verdicts: [verdict] });
      };
      const options = { ...who, cost, amounts: { tokens: 20 } };
      const { headers } = await project.client({ fetch }).check(limits, options);
      assert.deepEqual(headers, expected, compileLimits(limits).json);
    }
  }
});

test("checks at the same time share a batch, in order, and a lone one needs no timer", async (t) => {
  const [tidegate, who] = [project.client(), subject()];
  const verdicts = await Promise.all(
    Array.from({ length: 20 }, () => tidegate.check("5/day", who)),
  );
  assert.deepEqual(
    verdicts.map((each) => each.allowed),
    verdicts.map((_, index) => index < 5),
  );
  assert.equal(tidegate.sent.length, 1);

  t.mock.timers.enable({ apis: ["setTimeout", "setImmediate"] });
  const lone = tidegate.check("5/day", who);
  await null;
  assert.equal(tidegate.sent.length, 2);
  t.mock.timers.reset();
  await lone;
});

test("a burst is split into batches that fit the fast lane, and is counted exactly", async () => {
  const [tidegate, who] = [project.client(), subject()];
  const burst = Array.from({ length: 2_000 }, () => tidegate.check("700/day", who));
  assert.equal((await Promise.all(burst)).filter((each) => each.allowed).length, 700);
  assert.ok(tidegate.sent.every((body) => JSON.stringify(body).length <= 16_384));
  assert.ok(tidegate.sent.length < 50);
});

test("a check waits for the call under way, unless batching is off", async () => {
  for (const batch of [true, false]) {
    const [tidegate, who] = [project.client({ batch }), subject()];
    const first = tidegate.check("5/day", who);
    await null;
    const second = tidegate.check("5/day", who);
    await null;
    assert.equal(tidegate.sent.length, batch ? 1 : 2);
    assert.deepEqual([await first, await second].flatMap(remaining).sort(), [3, 4]);
  }
});

test("a limit that the server refuses fails its own check alone", async () => {
  const [tidegate, who] = [project.client(), subject()];
  const bad = { id: "Not an id", limit: 1, windowMs: 1_000 };
  const [first, second, third] = ["5/day", bad, "5/day"].map((each) => tidegate.check(each, who));
  await assert.rejects(second, invalidAt("limits.0.id"));
  assert.deepEqual([await first, await third].map(remaining), [[4], [3]]);
});

test("bad arguments are named, and nothing is sent", async () => {
  const tidegate = project.client();
  const key = "k";
  for (const [place, limits, options] of [
    ["limits", "5/fortnight", { key }],
    ["limits", [], { key }],
    ["limits", undefined, { key }],
    ["limits.1", ["5/day", 5], { key }],
    ["limits.window", { id: "a", limit: 1, window: 5 }, { key }],
    ["limits.0", "2 concurrent", { key }],
    ["key", "5/day", {}],
    ["key", "5/day", { key: 42 }],
    ["cost", "5/day", { key, cost: 1.5 }],
    ["amounts", "5/day", { key, amounts: new Map([["tokens", 1]]) }],
    ["amounts.tokens", "5/day", { key, amounts: { tokens: NaN } }],
    ["amounts.Tokens", "5/day", { key, amounts: { Tokens: 1 } }],
  ]) {
    await assert.rejects(tidegate.check(limits, options), invalidAt(place));
  }
  assert.deepEqual(tidegate.sent, []);

  const good = { url: "http://127.0.0.1:1", secretKey: "krsk_a", projectId: project.id };
  const bad = { url: "redis://a", secretKey: "tg_live_a", projectId: "p", onFailure: "shut" };
  for (const [name, value] of Object.entries({ ...bad, timeoutMs: 0, env: "prod" })) {
    assert.throws(() => new Tidegate({ ...good, [name]: value }), invalidAt(name));
  }
});

test("options may be typed as people paste them", async () => {
  const { TEST_URL: url, TEST_ADMIN_KEY: key } = process.env;
  const options = {
    url: ` ${url}/v1/`,
    secretKey: `${key}\n`,
    projectId: project.id.toUpperCase(),
  };
  assert.equal((await project.client(options).check("1/day", subject())).metered, true);
});

test("a limit whose unit has no amount is skipped, with one warning", async () => {
  const tidegate = project.client();
  for (const who of [subject(), subject()]) {
    const verdict = await tidegate.check("5 tokens/day", { ...who, amounts: { token: 9 } });
    assert.deepEqual([verdict.allowed, verdict.skipped], [true, ["key-5-tokens.1d"]]);
  }
  assert.equal(tidegate.logged.length, 1);
});

test("a reservation is amended, and ends once", async () => {
  const [tidegate, who] = [project.client(), subject()];
  const limits = ["9/hour", "1,000 tokens/hour", "1 concurrent"];
  const reserve = () => tidegate.reserve(limits, { ...who, amounts: { tokens: 100 } });
  const peek = () => tidegate.check(limits, { ...who, cost: 0, amounts: { tokens: 0 } });

  const first = await reserve();
  const second = await reserve();
  assert.deepEqual([first.allowed, second.verdict.deniedBy], [true, "key-1.concurrent"]);
  assert.equal(await second.settle(), false);
  assert.equal((await first.amend({ tokens: 5_000 })).allowed, false);
  assert.equal((await first.amend({ tokens: 600 })).allowed, true);
  assert.deepEqual(remaining(await peek()), [8, 400, 0]);
  assert.deepEqual([await first.settle({ tokens: 30 }), await first.cancel()], [true, false]);
  assert.equal((await first.amend({ tokens: 1 })).allowed, false);
  assert.equal(await (await reserve()).cancel(), true);
  assert.deepEqual(remaining(await peek()), [8, 970, 1]);
  await (await reserve())[Symbol.asyncDispose]();
  assert.deepEqual(remaining(await peek()), [7, 870, 1]);
});

test("a reservation renews itself, unless it is dropped", async () => {
  const [tidegate, kept, dropped] = [project.client(), subject(), subject()];
  const reserve = (who) => tidegate.reserve("1 concurrent", { ...who, leaseMs: 2_000 });
  const isFree = async (who) => (await tidegate.check("1 concurrent", { ...who, cost: 0 })).allowed;
  const reservation = await reserve(kept);
  await reserve(dropped).then(({ allowed }) => assert.ok(allowed));
  await eventually(() => (globalThis.gc(), isFree(dropped)));
  assert.equal(await isFree(kept), false);
  await reservation.settle();
});

test("wait sleeps for the exact wait, or gives the denial if that is too long", async () => {
  const [tidegate, who] = [project.client(), subject()];
  await tidegate.check("1/day", who);
  assert.equal((await tidegate.wait("1/day", { ...who, timeoutMs: 60_000 })).allowed, false);
  assert.equal((await tidegate.wait("1/day", { ...who, cost: 2 })).allowed, false);

  const rate = "5/second burst 1";
  tidegate.sent.length = 0;
  const [, waited] = await Promise.all([tidegate.check(rate, who), tidegate.wait(rate, who)]);
  assert.ok(waited.allowed && tidegate.sent.length >= 2 && tidegate.sent.length <= 3);

  const waiting = tidegate.wait("1/day", { ...who, signal: AbortSignal.timeout(50) });
  await assert.rejects(waiting, { name: "TimeoutError" });
});

test("an aborted check is not sent, and an aborted reserve is cancelled", async () => {
  const [tidegate, who, controller] = [project.client(), subject(), new AbortController()];
  const limits = ["5/day", "1 concurrent"];
  const check = tidegate.check("5/day", { ...who, signal: controller.signal });
  const reserve = tidegate.reserve(limits, { ...who, signal: controller.signal });
  controller.abort();
  await Promise.all([check, reserve].map((each) => assert.rejects(each, { name: "AbortError" })));
  const kinds = () => tidegate.sent.flatMap((body) => body.operations.map(({ kind }) => kind));
  await eventually(kinds, ["reserve", "cancel"]);
  const peek = async () => remaining(await tidegate.check(limits, { ...who, cost: 0 }));
  await eventually(peek, [5, 1]);
});

test("verifyKey names the caller, and charges its limits", async () => {
  const tidegate = project.client();
  const ofKey = { permissions: ["read"], metadata: { snake_case: 1 } };
  const key = await project.newKey({ external_id: "cus_42" }, ofKey);
  const { verdict, ...found } = await tidegate.verifyKey(key.key, { cost: 2 });
  const ids = { keyId: key.id, tenantId: key.tenant_id, externalId: "cus_42" };
  assert.deepEqual(found, { valid: true, code: null, plan: null, ...ids, ...ofKey });
  assert.equal(verdict.headers["X-RateLimit-Remaining"], "1");
  const unknown = await tidegate.verifyKey("guess");
  assert.deepEqual(
    [unknown.valid, unknown.code, unknown.verdict],
    [false, "API_KEY_INVALID", null],
  );
});

test("a published event arrives with a signature that verifies", async (t) => {
  const delivery = signal();
  const receiver = http.createServer(async (request, response) => {
    delivery.resolve([await buffer(request), request.headers]);
    response.end();
  });
  const [tidegate, { tenant_id }] = [project.client(), await project.newKey()];
  const url = await listen(t, receiver);
  const { secret } = await admin("POST", "/v1/webhooks", { tenant_id, url });
  const event = { tenantId: tenant_id, type: "invoice.paid", data: { for_whom: "Zoë" } };
  const { id } = await tidegate.publish(event);
  assert.deepEqual(await tidegate.publish({ ...event, id }), { id });

  const [body, headers] = await delivery;
  for (const given of [
    [body, headers],
    [body.toString(), new Headers(headers)],
  ]) {
    const got = verifyWebhook(...given, secret);
    assert.deepEqual([got.id, got.type, got.data], [id, event.type, event.data]);
  }
  assert.throws(() => verifyWebhook(`${body} `, headers, secret), { code: "UNAUTHENTICATED" });
  assert.throws(() => verifyWebhook(body, {}, secret), { code: "UNAUTHENTICATED" });
  assert.throws(() => verifyWebhook(JSON.parse(body), headers, secret), invalidAt("body"));
  assert.throws(() => verifyWebhook(body, headers, undefined), invalidAt("secret"));
  await assert.rejects(tidegate.publish({ ...event, tenantId: randomUUID() }), TidegateError);
});
