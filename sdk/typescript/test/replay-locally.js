// Replays the steps that tests/typescript/test_local.py has made, on a client with no server.

import assert from "node:assert/strict";
import { randomUUID } from "node:crypto";
import { readFileSync } from "node:fs";
import { Tidegate } from "tidegate";

const tidegate = new Tidegate({
  ...{ url: "http://127.0.0.1:1", secretKey: "krsk_a", projectId: randomUUID() },
  onFailure: "local",
  fetch: () => Promise.reject(new Error("The server is gone.")),
  logger: { warn() {}, error: assert.fail },
});
const steps = JSON.parse(readFileSync(process.argv[2], "utf8"));
const held = new Map();

for (const { kind, limits, options, which, now, expected } of steps) {
  Date.now = () => now;
  const result = await (kind in tidegate
    ? tidegate[kind](limits, options)
    : held.get(which)[kind](options.amounts));
  if (kind === "reserve") held.set(which, result);
  if (!expected) continue;
  const { allowed, deniedBy, retryAfterMs, shadowDeniedBy, ...rest } = result.verdict ?? result;
  const states = rest.limits.map((state) => Object.values(state));
  const got = [allowed, deniedBy, retryAfterMs, shadowDeniedBy, rest.skipped, rest.headers, states];
  const step = { kind, limits, options };
  assert.deepEqual([step, rest.metered, got], [step, false, expected]);
}
console.log(steps.length);
