// Keeps a reservation alive until it ends, and sees that its ending arrives.

import { COOLDOWN_MS, type Connection } from "./connection.js";
import { inBackground, type Timer } from "./timers.js";
import type { Amounts } from "./units.js";

export interface Adjustment {
  kind: "amend" | "settle" | "cancel" | "renew";
  amounts?: Amounts | undefined;
  lease_ms?: number;
  estimates?: Amounts;
  denied_by?: string | undefined;
}

export interface Applied {
  applied?: boolean;
  metered: boolean;
}

/** Sends an adjustment of one reservation. It gives undefined in an outage. */
export type Adjust<Reply = Applied> = (adjustment: Adjustment) => Promise<Reply | undefined>;

export const DEFAULT_LEASE_MS = 30_000;
const MAX_UNSENT_ENDINGS = 100_000;
const CORRECTABLE_MS = 3_600_000;

let unsentEndings = 0;

export class Lease {
  hasEnded = false;
  #timer: Timer | undefined;

  constructor(
    private readonly connection: Connection,
    private readonly adjust: Adjust,
    private readonly leaseMs: number,
  ) {
    this.#renewAfter(leaseMs / 3);
  }

  /** Frees the slots, and leaves the amounts open. */
  release(): void {
    if (!this.#timer) return;
    this.#stopRenewing();
    void attempt(this.adjust, { kind: "renew", lease_ms: 0 });
  }

  /** Returns whether the server applied the ending. Only the first counts, and none rejects. */
  async end(ending: Adjustment): Promise<boolean> {
    if (this.hasEnded) return false;
    this.hasEnded = true;
    this.#stopRenewing();
    return deliver(this.adjust, ending, performance.now() + CORRECTABLE_MS);
  }

  #stopRenewing(): void {
    clearTimeout(this.#timer);
    this.#timer = undefined;
  }

  #renewAfter(delayMs: number): void {
    // The timer refers to it weakly, so a lease that is dropped without being ended runs out.
    const lease = new WeakRef(this);
    this.#timer = inBackground(delayMs, () => {
      const alive = lease.deref();
      if (alive) void alive.#renew();
    });
  }

  async #renew(): Promise<void> {
    const reply = await attempt(this.adjust, { kind: "renew", lease_ms: this.leaseMs });
    if (!this.#timer) return;
    if (!reply?.metered) this.#renewAfter(this.leaseMs / 6);
    else if (reply.applied) this.#renewAfter(this.leaseMs / 3);
    else this.connection.warnOnce("A lease ended before it was renewed, so its slots are free.");
  }
}

/** A reservation ends once, so an ending that an outage may have swallowed is safe to repeat. */
async function deliver(adjust: Adjust, ending: Adjustment, giveUpAt: number): Promise<boolean> {
  const reply = await attempt(adjust, ending);
  if (!reply?.metered && unsentEndings < MAX_UNSENT_ENDINGS && performance.now() < giveUpAt) {
    unsentEndings++;
    inBackground(COOLDOWN_MS / 2, () => {
      unsentEndings--;
      void deliver(adjust, ending, giveUpAt);
    });
  }
  return reply?.applied === true;
}

function attempt(adjust: Adjust, adjustment: Adjustment): Promise<Applied | undefined> {
  // It rejects only if the server has refused the client, and that is logged.
  return adjust(adjustment).catch(() => undefined);
}
