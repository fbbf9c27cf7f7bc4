// Python's tests run the same file of vectors.

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { test } from "node:test";
import { compileLimits } from "../dist/esm/limits.js";
import { isPreflight, presentedClient, presentedKey } from "../dist/esm/requests/incoming.js";
import { subjectsIn } from "../dist/esm/subjects.js";

const file = process.env.TEST_VECTORS ?? new URL("vectors.json", import.meta.url);
const answers = {
  limits(given) {
    try {
      return JSON.parse(compileLimits(given).json);
    } catch (error) {
      assert.equal(error.code, "VALIDATION_FAILED");
      return null;
    }
  },
  subjects: ({ namespace, subject }) => subjectsIn(namespace)(subject),
  headers(given) {
    const header = (name) => given[name];
    const client = presentedClient(header) ?? null;
    return { key: presentedKey(header), client, preflight: isPreflight(header) };
  },
};

for (const [kind, cases] of Object.entries(JSON.parse(readFileSync(file, "utf8")))) {
  test(`${kind} are read as Python reads them`, () => {
    for (const each of cases) {
      assert.deepEqual({ given: each.given, expected: answers[kind](each.given) }, each);
    }
  });
}
