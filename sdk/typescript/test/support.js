// A project on the server that pytest starts, and a relay that can fail in front of it.

import assert from "node:assert/strict";
import { once } from "node:events";
import net from "node:net";
import { Tidegate } from "tidegate";

const { TEST_URL: url, TEST_ADMIN_KEY: adminKey } = process.env;
// These stay real while a test mocks the timers.
const { setTimeout: realTimeout } = globalThis;
const { now: realNow } = Date;

export async function admin(method, path, body) {
  assert.ok(url, "Run these tests through scripts/check, or with `pytest tests/typescript`.");
  const headers = { authorization: `Bearer ${adminKey}`, "content-type": "application/json" };
  const response = await fetch(url + path, { method, headers, body: JSON.stringify(body) });
  const text = await response.text();
  assert.ok(response.ok, text);
  return text && JSON.parse(text);
}

export async function newProject(policy) {
  const { id } = await admin("POST", "/v1/projects", { name: "api" });
  if (policy) await admin("PUT", `/v1/projects/${id}/policy`, policy);
  return {
    id,

    /** Returns a client, with what it has logged and the bodies of the calls that it has sent. */
    client(options) {
      const [logged, sent] = [[], []];
      const log = (message) => logged.push(message);
      const send = options?.fetch ?? fetch;
      const tidegate = new Tidegate({
        ...{ url, secretKey: adminKey, projectId: id, timeoutMs: 20_000, ...options },
        logger: { warn: log, error: log },
        fetch(address, init) {
          if (!address.endsWith("/ingest")) sent.push(JSON.parse(init.body));
          return send(address, init);
        },
      });
      return Object.assign(tidegate, { logged, sent });
    },

    async newKey(ofTenant = {}, ofKey = {}) {
      const tenant = await admin("POST", "/v1/tenants", { project_id: id, name: "A", ...ofTenant });
      return admin("POST", "/v1/keys", { tenant_id: tenant.id, ...ofKey });
    },

    /** Returns what is left of each of a key's limits, by the limit's id. */
    async remaining(key, amounts) {
      const body = { project_id: id, key: key.key, cost: 0, amounts };
      const { verdict } = await admin("POST", "/v1/keys/verify", body);
      return Object.fromEntries(verdict.limits.map((limit) => [limit.id, limit.remaining]));
    },

    async usage(key) {
      const { data } = await admin("GET", `/v1/usage?project_id=${id}&key_id=${key.id}`);
      const sum = (read) => data.reduce((total, row) => total + (read(row) ?? 0), 0);
      const counts = ["allowed", "denied", "units"].map((name) => [name, sum((row) => row[name])]);
      return { ...Object.fromEntries(counts), tokens: sum((row) => row.amounts.tokens) };
    },
  };
}

/** Listens on loopback until the test ends, and returns the address. */
export async function listen(t, server) {
  await once(server.listen(0, "127.0.0.1"), "listening");
  t.after(() => {
    server.closeAllConnections?.();
    server.close();
  });
  return `http://127.0.0.1:${server.address().port}`;
}

/** In `mode` "frozen" it swallows requests, and in "lossy" it delivers them and loses the reply. */
export async function newRelay(t) {
  const sockets = [];
  const relay = { mode: "up" };
  const server = net.createServer((client) => {
    const upstream = net.connect(new URL(url).port, "127.0.0.1");
    for (const socket of [client, upstream]) {
      sockets.push(socket);
      socket.on("error", () => {}).on("close", () => (client.destroy(), upstream.destroy()));
    }
    client.on("data", (data) => {
      if (relay.mode === "down") client.destroy();
      else if (relay.mode !== "frozen") upstream.write(data);
    });
    upstream.on("data", (data) => (relay.mode === "lossy" ? client.destroy() : client.write(data)));
  });
  t.after(() => sockets.forEach((socket) => socket.destroy()));
  return Object.assign(relay, { url: await listen(t, server) });
}

/** Returns the function that moves the client's monotonic clock forward. */
export function skipTime(t) {
  const now = performance.now.bind(performance);
  let skipped = 0;
  t.mock.method(performance, "now", () => now() + skipped);
  return (ms) => (skipped += ms);
}

/** Polls until `read` gives `expected`, for what happens in the background. */
export async function eventually(read, expected = true) {
  for (const deadline = realNow() + 30_000; ;) {
    try {
      return assert.deepEqual(await read(), expected);
    } catch (error) {
      if (realNow() > deadline) throw error;
      await new Promise((resolve) => realTimeout(resolve, 10));
    }
  }
}

/** Returns a promise that has its own `resolve`. */
export function signal() {
  let resolve;
  return Object.assign(new Promise((given) => (resolve = given)), { resolve });
}
