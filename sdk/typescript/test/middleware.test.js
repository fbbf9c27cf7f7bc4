import assert from "node:assert/strict";
import { randomUUID } from "node:crypto";
import { describe, test } from "node:test";
import { setTimeout as delay } from "node:timers/promises";
import { frameworks } from "./frameworks.js";
import { admin, eventually, listen, newProject, newRelay, signal } from "./support.js";

const POLICY = {
  units: ["tokens"],
  default: { limits: "10/hour", ip: "100,000/hour" },
  plans: {
    llm: { limits: ["10/hour", "1,000 tokens/hour", "1 concurrent"] },
    internal: { limits: "unlimited" },
  },
  routes: {
    "POST /chat": { amounts: { tokens: 100 }, refund_on: ["5xx", 404] },
    "POST /exports/{id}": { limits: "1/hour", requires: ["export"] },
    "POST /login": { ip: "2/hour", public: true, refund_on: ["2xx"] },
    "POST /pay": { on_failure: "closed" },
    "GET /status": { exempt: true },
  },
};
const project = await newProject(POLICY);
const left = async (key) => {
  const remaining = await project.remaining(key, { tokens: 0 });
  return [remaining["key.1h"], remaining["key-tokens.1h"]];
};
const refusal = async (response) => {
  assert.match(response.headers.get("content-type"), /^application\/json/);
  return [response.status, (await response.json()).code];
};
let addresses = 0;

for (const [name, makeServer] of Object.entries(frameworks)) {
  /** Returns `request(line, key, init)`, whose `handle` the test may replace. */
  async function serve(t, options = {}, tidegate = project.client()) {
    const server = await makeServer(tidegate, (call) => request.handle(call), options);
    const url = await listen(t, server);
    function request(line, key, { headers, ...init } = {}) {
      const [method, path] = line.split(" ");
      const authorization = key ? { authorization: `Bearer ${key.key}` } : {};
      return fetch(url + path, { method, headers: { ...authorization, ...headers }, ...init });
    }
    return Object.assign(request, { handle: () => 200 });
  }

  describe(name, { concurrency: true }, () => {
    test("a key names its caller, and its limits are in the headers", async (t) => {
      const request = await serve(t);
      const key = await project.newKey({ external_id: randomUUID() }, { metadata: { a_b: 1 } });
      const response = await request("GET /items?q=1", key, { headers: { origin: "https://a" } });
      const { externalId, ...caller } = (await response.json()).caller;
      const ids = { tenantId: key.tenant_id, keyId: key.id };
      assert.deepEqual(caller, { ...ids, plan: null, permissions: null, metadata: { a_b: 1 } });
      assert.equal(externalId.length, 36);
      assert.equal(response.headers.get("ratelimit"), '"key.1h";r=9;t=3600');
      assert.match(response.headers.get("access-control-expose-headers"), /Retry-After/);
    });

    test("refusals never reach the handler, however the path is spelled", async (t) => {
      const request = await serve(t);
      const key = await project.newKey({}, { permissions: ["export"] });
      const reader = await project.newKey({}, { permissions: [] });
      assert.equal((await request("POST /exports/1", key)).status, 200);
      let handled = 0;
      request.handle = () => (handled++, 200);
      const missing = await request("GET /items");
      assert.deepEqual(await refusal(missing), [401, "API_KEY_MISSING"]);
      assert.equal(missing.headers.get("www-authenticate"), "Bearer");
      assert.deepEqual(await refusal(await request("GET /", { key: "x" })), [
        401,
        "API_KEY_INVALID",
      ]);
      for (const path of ["/exports/2", "/EXPORTS/2/", "/%65xports/2"]) {
        const limited = await request(`POST ${path}`, key);
        assert.deepEqual(await refusal(limited), [429, "RATE_LIMITED"]);
        assert.ok(limited.headers.get("retry-after") > 3_000);
        const denied = await request(`POST ${path}`, reader);
        assert.deepEqual(await refusal(denied), [403, "PERMISSION_DENIED"]);
      }
      assert.equal(handled, 0);
    });

    test("a preflight asks nobody, and an exempt route needs no key", async (t) => {
      const tidegate = project.client();
      const request = await serve(t, {}, tidegate);
      const headers = { origin: "https://a", "access-control-request-method": "GET" };
      assert.deepEqual(await (await request("OPTIONS /a", null, { headers })).json(), {
        caller: null,
      });
      assert.deepEqual(tidegate.sent, []);
      assert.equal((await request("OPTIONS /a")).status, 401);
      const status = await request("GET /status");
      assert.deepEqual([status.status, status.headers.has("ratelimit")], [200, false]);
    });

    test("the framework finds the address, and only failed logins count", async (t) => {
      const logIn = async (request, status, address) => {
        request.handle = () => status;
        const headers = { "x-forwarded-for": `2001:db8:${address}::1` };
        return (await request("POST /login", null, { headers })).status;
      };
      const trusting = await serve(t, { trustsProxy: true });
      const [address, statuses] = [++addresses, []];
      for (const status of [200, 200, 200, 401, 401, 200]) {
        statuses.push(await logIn(trusting, status, address));
      }
      assert.deepEqual(statuses, [200, 200, 200, 401, 401, 429]);
      assert.equal(await logIn(trusting, 200, ++addresses), 200);
      assert.equal(await logIn(trusting, 200, "not an address"), 200);
      assert.equal(await logIn(await serve(t), 200, address), 200);
    });

    test("amounts are reserved, settled and refunded before the response ends", async (t) => {
      const [request, key] = [await serve(t), await project.newKey({ plan: "llm" })];
      const chat = async (handle) => {
        request.handle = handle;
        const response = await request("POST /chat", key);
        await response.text();
        return [response.status, ...(await left(key))];
      };
      assert.deepEqual(await chat(() => 200), [200, 9, 900]);
      assert.deepEqual(await chat((call) => (call.settle({ tokens: 7 }), 200)), [200, 8, 893]);
      const reserving = (tokens) => (call) => call.reserve({ tokens }).then(() => 200);
      assert.deepEqual(await chat(reserving(300)), [200, 7, 593]);
      assert.deepEqual(await chat(() => 404), [404, 7, 593]);
      assert.deepEqual(await chat(() => Promise.reject(new Error("Broken"))), [500, 7, 593]);
      assert.deepEqual(await chat((call) => call.settle({ toknes: 1 })), [500, 7, 593]);
      const fallBack = (call) => reserving(900)(call).catch(() => reserving(3)(call));
      assert.deepEqual(await chat(fallBack), [200, 6, 590]);

      for (const handle of [reserving(900), (call) => reserving(900)(call).catch(() => 500)]) {
        request.handle = handle;
        const refused = await request("POST /chat", key);
        assert.deepEqual(await refusal(refused), [429, "RATE_LIMITED"]);
        assert.match(refused.headers.get("ratelimit"), /^"key-tokens.1h"/);
        assert.deepEqual(await left(key), [6, 590]);
      }
      await eventually(() => project.usage(key), { allowed: 7, denied: 2, units: 4, tokens: 410 });
    });

    test("options read the key and estimate amounts, and usage needs no limit", async (t) => {
      const key = await project.newKey({ plan: "internal" });
      const request = await serve(t, { readKey: () => key.key, amounts: () => ({ tokens: 40 }) });
      await request("GET /");
      request.handle = (call) => (call.settle({ tokens: 2 }), 200);
      await request("POST /chat");
      await eventually(() => project.usage(key), { allowed: 2, denied: 0, units: 2, tokens: 42 });
    });

    test("whatever readKey finds is judged as a key, and with none the headers count", async (t) => {
      const key = await project.newKey();
      const found = [undefined, "", [key.key, "b"], { a: 1 }, "\ud800", "a".repeat(9_000_000)];
      const request = await serve(t, { readKey: () => found.shift() });
      const statuses = [];
      while (found.length) statuses.push((await request("GET /", key)).status);
      assert.deepEqual(statuses, [200, 200, 401, 401, 401, 401]);
    });

    test("a slot lasts until its stream ends, and a HEAD holds none afterwards", async (t) => {
      const [request, key, finish] = [
        await serve(t),
        await project.newKey({ plan: "llm" }),
        signal(),
      ];
      request.handle = async function* (call) {
        yield "first";
        await finish;
        call.settle({ tokens: 20 });
        yield " and last";
      };
      const streaming = await request("POST /chat", key);
      request.handle = () => 200;
      assert.deepEqual(await refusal(await request("GET /", key)), [429, "RATE_LIMITED"]);
      finish.resolve();
      assert.equal(await streaming.text(), "first and last");
      assert.deepEqual(await left(key), [9, 980]);
      assert.equal((await request("HEAD /", key)).status, 200);
      assert.equal((await request("GET /", key)).status, 200);
    });

    test("a client that leaves a stream frees its slot, and pays for what it got", async (t) => {
      const [request, key] = [await serve(t), await project.newKey({ plan: "llm" })];
      request.handle = async function* (call) {
        try {
          for (;;) yield await delay(20, "more");
        } finally {
          call.settle({ tokens: 33 });
        }
      };
      await (await request("POST /chat", key)).body.cancel();
      await eventually(() => left(key), [9, 967]);
      request.handle = () => 200;
      assert.equal((await request("GET /", key)).status, 200);
    });

    test("a handler that outlives its client loses its slot, and earns no refund", async (t) => {
      const [request, key] = [await serve(t), await project.newKey({ plan: "llm" })];
      const [controller, finish] = [new AbortController(), signal()];
      request.handle = async (call) => {
        request.handle = () => 200;
        controller.abort();
        await finish;
        call.settle({ tokens: 250 });
        return 503;
      };
      await assert.rejects(request("POST /chat", key, { signal: controller.signal }));
      await eventually(async () => (await delay(200), (await request("GET /", key)).status), 200);
      finish.resolve();
      await eventually(() => left(key), [8, 750]);
    });

    test("a wrong secret key or project is the vendor's 500, and is logged", async (t) => {
      for (const options of [{ secretKey: "krsk_wrong" }, { projectId: randomUUID() }]) {
        const tidegate = project.client(options);
        const request = await serve(t, {}, tidegate);
        assert.deepEqual(await refusal(await request("GET /", { key: "x" })), [500, "INTERNAL"]);
        assert.match(tidegate.logged[0], /No check can be made/);
      }
    });

    test("an outage repeats recent passes, and lets nothing else in", async (t) => {
      const relay = await newRelay(t);
      const [open, closed] = await Promise.all(
        ["open", "closed"].map((onFailure) =>
          serve(t, {}, project.client({ url: relay.url, onFailure })),
        ),
      );
      const [key, revoked, unseen] = await Promise.all([0, 1, 2].map(() => project.newKey()));
      const passes = [
        [open, "GET /a", key],
        [open, "GET /status"],
      ];
      const once = [
        [open, "POST /pay", key],
        [open, "GET /a", revoked],
        [closed, "GET /a", key],
      ];
      for (const [request, ...rest] of [...passes, ...once]) {
        assert.equal((await request(...rest)).status, 200);
      }
      await admin("DELETE", `/v1/keys/${revoked.id}`);
      assert.equal((await open("GET /b", revoked)).status, 401);

      relay.mode = "down";
      open.handle = async (call) => (await call.reserve({ tokens: 1 }), call.metered ? 500 : 200);
      for (const [request, ...rest] of passes) assert.equal((await request(...rest)).status, 200);
      assert.equal((await (await open("GET /a?other", key)).json()).caller.keyId, key.id);
      const never = [
        [open, "GET /b", key],
        [open, "PUT /a", key],
        [open, "GET /a", unseen],
        [open, "GET /a"],
      ];
      for (const [request, ...rest] of [...once, ...never]) {
        assert.deepEqual(await refusal(await request(...rest)), [503, "LIMITER_UNAVAILABLE"]);
      }
    });
  });
}
