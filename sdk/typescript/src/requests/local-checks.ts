// Holds a repeated pass to the limits that the server last applied to it, under `local`.

import { LocalCounters, type Counted } from "../local/counters.js";
import type { Amounts } from "../units.js";
import { verdictFrom, type Verdict } from "../verdict.js";
import type { IncomingRequest } from "./authorizer.js";
import { Decision } from "./decision.js";
import type { Pass } from "./recent-passes.js";
import type { Refusal } from "./refusals.js";

export interface LocalCheck extends Counted {
  by_address: boolean;
  cost: number;
  amounts: Amounts;
}

export class LocalChecks {
  readonly #ofAddresses = new LocalCounters();
  readonly #ofCallers = new LocalCounters();

  /** The caller's check comes last, so the headers of a pass describe its plan. */
  decide({ caller, checks = [] }: Pass, { clientIp = "", amounts }: IncomingRequest): Decision {
    let headers: Record<string, string> = {};
    for (const check of checks) {
      const verdict = verdictFrom(
        check.by_address
          ? this.#ofAddresses.check({ ...check, key: clientIp }, check.cost)
          : this.#ofCallers.check(check, check.cost, { ...check.amounts, ...amounts }),
      );
      if (!verdict.allowed) return Decision.refused(refusalOf(verdict, check.by_address));
      if ("RateLimit" in verdict.headers) headers = verdict.headers;
    }
    return new Decision(caller, false, headers);
  }
}

function refusalOf(verdict: Verdict, byAddress: boolean): Refusal {
  const headers = { ...verdict.headers, "Content-Type": "application/json" };
  const refusing = verdict.limits.find(({ id }) => id === verdict.deniedBy);
  const scope = byAddress ? "ip" : refusing?.scope;
  if (verdict.retryAfterMs === null) {
    const message = `The request costs more than ${String(verdict.deniedBy)} can ever admit.`;
    const details = { scope, limit: refusing?.burst ?? refusing?.limit };
    return { status: 400, headers, body: { code: "COST_EXCEEDS_LIMIT", message, details } };
  }
  const retryAfterSeconds = Math.ceil(verdict.retryAfterMs / 1000);
  const message = `Too many requests. Try again in ${retryAfterSeconds} s.`;
  const details = { scope, retryAfterSeconds };
  return { status: 429, headers, body: { code: "RATE_LIMITED", message, details } };
}
