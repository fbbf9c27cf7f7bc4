// The counters of `onFailure: "local"`. They start from zero, and are never copied to the server.

import type { WireLimit } from "../limits.js";
import type { Amounts } from "../units.js";
import type { WireState, WireVerdict } from "../verdict.js";
import { newCounter, windowAt, type Charge, type Counter } from "./algorithms.js";

/** Limits, and whose they are. Each limit has its subject. */
export interface Counted {
  limits: WireLimit[];
  key: string | null | undefined;
  tenant: string | null | undefined;
}

/** What a reservation holds of one limit. */
interface Held {
  estimate: number;
  charges: Charge[];
}

/** Gives the amount that a limit should hold, or undefined to leave the limit out. */
type AmountOf = (limit: WireLimit) => number | undefined;
/** Null stands for a shadow limit that would have refused, and so is charged nothing. */
type Holdings = Map<WireLimit, Held | null>;

export const MAX_COUNTERS = 100_000;
const SWEEP_INTERVAL_MS = 1_000;

// It frees the slots of a dropped reservation. It is made late, since some runtimes lack it.
let dropped: FinalizationRegistry<Holdings> | undefined;

export class LocalCounters {
  readonly #counters = new Map<string, Counter>();
  #sweepAt = 0;

  /** A cost of 0 only looks. */
  check(counted: Counted, cost: number, amounts: Amounts = {}): WireVerdict {
    return this.decide(counted, inCheck(cost, amounts), new Map(), cost === 0);
  }

  reset(counted: Counted): void {
    for (const limit of counted.limits) {
      if (limit.algorithm !== "concurrent") this.#counters.delete(nameOf(limit, counted));
    }
  }

  /** Brings every holding to its amount if all the enforced limits have room, or else none. */
  decide(counted: Counted, amountOf: AmountOf, holdings: Holdings, isPeek = false): WireVerdict {
    const now = Date.now();
    const waits = counted.limits.flatMap((limit) => {
      const [amount, held] = [amountOf(limit), holdings.get(limit)];
      if (amount === undefined && (limit.unit || !holdings.size)) return [];
      const isCovered = amount === undefined || held === null || (held && amount <= held.estimate);
      const counter = this.#counters.get(nameOf(limit, counted)) ?? newCounter(limit);
      return { limit, amount, ms: isCovered ? 0 : waitOf(counter, limit, amount, held, now) };
    });
    const refusing = waits.filter(({ limit, ms }) => ms && !limit.shadow);
    const [longest] = refusing.sort((a, b) => b.ms - a.ms);
    for (const { limit, amount, ms } of longest || isPeek ? [] : waits) {
      if (ms) holdings.set(limit, holdings.get(limit) ?? null);
      else if (amount !== undefined) this.hold(counted, limit, amount, holdings);
    }
    return {
      allowed: !longest,
      metered: false,
      now_ms: now,
      denied_by: longest?.limit.id ?? null,
      shadow_denied_by: waits.filter((w) => w.ms && w.limit.shadow).map((w) => w.limit.id),
      retry_after_ms: longest && longest.ms < Infinity ? longest.ms : null,
      limits: waits.map(({ limit, ms }) => this.#state(counted, limit, !ms, now)),
      skipped: [],
    };
  }

  /** Charges or refunds the difference from what is held, even past the limit. */
  hold(counted: Counted, limit: WireLimit, amount: number, holdings: Holdings): void {
    if (holdings.get(limit) === null) return;
    const held = holdings.get(limit) ?? { estimate: 0, charges: [] };
    const now = Date.now();
    if (amount > held.estimate) {
      const counter = this.#kept(nameOf(limit, counted), limit, now);
      held.charges.unshift(counter.charge(limit, amount - held.estimate, now));
      held.estimate = amount;
    } else {
      lower(held, amount, now);
    }
    holdings.set(limit, held);
  }

  /** When there is no room, a new counter is not kept, so its subject passes as under `open`. */
  #kept(name: string, limit: WireLimit, now: number): Counter {
    const counters = this.#counters;
    const found = counters.get(name);
    if (found) return found;
    if (counters.size >= MAX_COUNTERS && now >= this.#sweepAt) {
      this.#sweepAt = now + SWEEP_INTERVAL_MS;
      for (const [each, counter] of counters) if (!counter.read(now).used) counters.delete(each);
    }
    const counter = newCounter(limit);
    if (counters.size < MAX_COUNTERS) counters.set(name, counter);
    return counter;
  }

  #state(counted: Counted, limit: WireLimit, allowed: boolean, now: number): WireState {
    const { used, resetAt } = (
      this.#counters.get(nameOf(limit, counted)) ?? newCounter(limit)
    ).read(now);
    const [start, end] = windowAt(limit, now);
    const remaining = Math.max(capacityOf(limit) - used, 0);
    return { ...limit, window_ms: end - start, allowed, remaining, reset_after_ms: resetAt - now };
  }
}

/** What one reservation holds of the local counters. */
export class LocalHold {
  readonly #holdings: Holdings = new Map();

  constructor(
    private readonly counters: LocalCounters,
    private readonly counted: Counted,
  ) {}

  reserve(cost: number, amounts: Amounts): WireVerdict {
    (dropped ??= new FinalizationRegistry(freeSlots)).register(this, this.#holdings, this);
    return this.counters.decide(this.counted, inCheck(cost, amounts), this.#holdings);
  }

  amend(amounts: Amounts): WireVerdict {
    return this.counters.decide(this.counted, (limit) => ofUnit(limit, amounts), this.#holdings);
  }

  /** With no `used` amounts it is cancelled. If only the server has charged it, nothing changes. */
  end(used?: Amounts): void {
    const holdings = this.#holdings;
    dropped?.unregister(this);
    freeSlots(holdings);
    for (const limit of holdings.size ? this.counted.limits : []) {
      const amount = used ? ofUnit(limit, used) : 0;
      if (amount !== undefined) this.counters.hold(this.counted, limit, amount, holdings);
    }
    holdings.clear();
  }
}

function freeSlots(holdings: Holdings): void {
  for (const [limit, held] of holdings) {
    if (held && limit.algorithm === "concurrent") lower(held, 0, Date.now());
  }
}

/** Refunds the newest charges first. */
function lower(held: Held, amount: number, now: number): void {
  for (const charge of held.charges) {
    const back = Math.min(charge.amount, held.estimate - amount);
    if (back) charge.refund(back, now);
    charge.amount -= back;
    held.estimate -= back;
  }
}

/** It is infinite for more than the limit can ever admit. An amount of 0 needs room for 1. */
function waitOf(
  counter: Counter,
  limit: WireLimit,
  amount: number,
  held: Held | undefined,
  now: number,
): number {
  if (amount > capacityOf(limit)) return Infinity;
  const excess = counter.read(now).used + (amount - (held?.estimate ?? 0) || 1) - capacityOf(limit);
  return excess > 0 ? counter.waitFor(excess, now) : 0;
}

function inCheck(cost: number, amounts: Amounts): AmountOf {
  return (limit) => {
    if (limit.unit) return ofUnit(limit, amounts);
    return limit.algorithm === "concurrent" ? 1 : cost && (limit.cost ?? cost);
  };
}

function ofUnit({ unit }: WireLimit, amounts: Amounts): number | undefined {
  return unit && Object.hasOwn(amounts, unit) ? amounts[unit] : undefined;
}

function capacityOf(limit: WireLimit): number {
  return limit.burst ?? limit.limit;
}

function nameOf(limit: WireLimit, { key, tenant }: Counted): string {
  const { id, scope, unit, algorithm, window_ms: windowMs, period, anchor, shadow } = limit;
  const whose = [tenant, scope === "key" ? key : null];
  return JSON.stringify([...whose, id, unit, algorithm, windowMs, period, anchor, !shadow]);
}
