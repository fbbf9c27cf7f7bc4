// Remembers which requests have passed lately, so that they can pass again in an outage.

import type { Caller } from "./decision.js";
import type { LocalCheck } from "./local-checks.js";

export interface Pass {
  caller: Caller | null;
  until: number;
  /** What to count in this process before it is repeated. */
  checks: LocalCheck[] | undefined;
}

export const MAX_PASSES = 50_000;
/** This keeps one caller, whose paths never repeat, from pushing everybody else's out. */
export const MAX_PASSES_PER_KEY = 1_000;
const LONGEST_NAME = 1_024;
/** A pass with no caller owes nothing to any key that was sent, so made-up keys take no room. */
const ANONYMOUS = "";

export class RecentPasses {
  #byKey = new Map<string, Map<string, Pass>>();
  #size = 0;

  /** `request` names everything but the key that the pass depends on. */
  find(key: string, request: string): Pass | undefined {
    const pass = this.#byKey.get(key)?.get(request) ?? this.#byKey.get(ANONYMOUS)?.get(request);
    return pass && performance.now() < pass.until ? pass : undefined;
  }

  keep(key: string, request: string, pass: Pass): void {
    if (!pass.caller) this.forget(key, request);
    if (key.length + request.length > LONGEST_NAME) return;
    const owner = pass.caller ? key : ANONYMOUS;
    const passes = this.#byKey.get(owner) ?? new Map<string, Pass>();
    // A map keeps the order of insertion, so its first entry is the one least recently used.
    this.#byKey.delete(owner);
    this.#byKey.set(owner, passes);
    if (!passes.delete(request)) this.#size++;
    passes.set(request, pass);
    if (passes.size > MAX_PASSES_PER_KEY) this.forget(owner, first(passes));
    if (this.#size > MAX_PASSES) this.forgetKey(first(this.#byKey));
  }

  forget(key: string, request: string): void {
    const passes = this.#byKey.get(key);
    if (passes?.delete(request)) this.#size--;
    if (passes?.size === 0) this.#byKey.delete(key);
  }

  /** The route is no longer open to all, so the request's anonymous pass goes too. */
  forgetRefused(key: string, request: string): void {
    this.forget(key, request);
    this.forget(ANONYMOUS, request);
  }

  forgetKey(key: string): void {
    this.#size -= this.#byKey.get(key)?.size ?? 0;
    this.#byKey.delete(key);
  }
}

function first(map: Map<string, unknown>): string {
  return map.keys().next().value ?? "";
}
