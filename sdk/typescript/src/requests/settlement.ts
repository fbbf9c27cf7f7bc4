// Holds one request's reservation until its response ends.

import type { Connection } from "../connection.js";
import { DEFAULT_LEASE_MS, Lease, type Adjust, type Adjustment, type Applied } from "../lease.js";
import { inBackground, type Timer } from "../timers.js";
import type { Amounts } from "../units.js";
import { ReserveRefused, UNAVAILABLE, type Refusal } from "./refusals.js";

/** The part of the server's decision that is about the end of the response. */
export interface WireSettling {
  reservation: string | null;
  /** Statuses, and classes of them such as `5xx`. */
  refund_on: (number | string)[];
  outage_ms: number;
  units?: string[];
  amounts?: Amounts;
  has_slots?: boolean;
}

export interface WireAmendment extends Applied {
  refusal?: Refusal;
  denied_by?: string;
}

/** How long a handler keeps its slots after its client has gone, so that it can stop first. */
const DISCONNECT_GRACE_MS = 1_000;
/** How long it then has to say what it used. No framework tells when a handler has given up. */
const LATE_SETTLE_MS = 600_000;

export class Settlement {
  /** Set while the handler's latest `reserve` stands refused. */
  refused: ReserveRefused | undefined;
  readonly #lease: Lease;
  #deniedBy: string | undefined;
  /** The route's, and then those of each `reserve` that fitted. */
  #estimates: Amounts;
  #used: Amounts = {};
  #hasSettled = false;
  #isDisconnected = false;
  #lateEnding: Timer | undefined;

  constructor(
    private readonly connection: Connection,
    private readonly adjust: Adjust<WireAmendment>,
    private readonly decided: WireSettling,
    private readonly failsOpen: boolean,
  ) {
    this.#estimates = decided.amounts ?? {};
    this.#lease = new Lease(connection, adjust, DEFAULT_LEASE_MS);
  }

  async reserve(amounts: Amounts): Promise<void> {
    if (!this.#isOpen("reserve")) return;
    this.refused = undefined;
    const reply = await this.adjust({ kind: "amend", amounts });
    if (reply) this.connection.noteMetered(reply.metered);
    // It is neither applied nor refused if the counter store has lost the reservation.
    const isCounted = reply?.metered && (reply.applied === true || reply.refusal);
    if (!isCounted) this.connection.noteUncounted();
    const refusal = isCounted ? reply.refusal : this.failsOpen ? undefined : UNAVAILABLE;
    if (refusal) {
      this.#deniedBy = reply?.denied_by;
      throw (this.refused = new ReserveRefused(refusal));
    }
    this.#estimates = { ...this.#estimates, ...amounts };
    this.#used = only(this.#used, (unit) => !Object.hasOwn(amounts, unit));
  }

  settle(amounts: Amounts): void {
    if (!this.#isOpen("settle")) return;
    for (const unit of Object.keys(amounts).filter(
      (each) => !Object.hasOwn(this.#estimates, each),
    )) {
      this.connection.warnOnce(
        `A handler settled ${unit} without reserving it, so its route can never be refused for ` +
          "it. Give the route `amounts`, or call `reserve`.",
      );
    }
    this.#used = { ...this.#used, ...amounts };
    this.#hasSettled = true;
    if (this.#isDisconnected) this.#endAfter(DISCONNECT_GRACE_MS);
  }

  /**
   * Ends the reservation. If the client's next request could tell the difference, this returns a
   * promise, and the response's last byte should wait for it.
   */
  end(status?: number): Promise<unknown> | undefined {
    if (this.#lease.hasEnded) return undefined;
    clearTimeout(this.#lateEnding);
    const ending = this.#ending(status);
    const sent = this.#lease.end(ending);
    return this.decided.has_slots || this.#hasSettled || ending.kind === "cancel"
      ? sent
      : undefined;
  }

  /** The client has gone before the response ended. That never earns a refund. */
  disconnect(): void {
    if (this.#lease.hasEnded || this.#isDisconnected) return;
    this.#isDisconnected = true;
    const maySettleLate = this.decided.units?.length && !this.#hasSettled;
    this.#endAfter(maySettleLate ? LATE_SETTLE_MS : DISCONNECT_GRACE_MS);
    inBackground(DISCONNECT_GRACE_MS, () => {
      this.#lease.release();
    });
  }

  #ending(status: number | undefined): Adjustment {
    // Work that was done is paid for, although a later `reserve` was refused.
    if (
      this.refused &&
      !this.#hasSettled &&
      (status ?? this.refused.status) === this.refused.status
    ) {
      return { kind: "cancel", denied_by: this.#deniedBy ?? "" };
    }
    const isRefunded =
      status !== undefined &&
      !this.#isDisconnected &&
      this.decided.refund_on.some((each) => each === status || each === `${(status / 100) | 0}xx`);
    if (isRefunded) return { kind: "cancel" };
    // Settling an estimate as it is would charge a shadow limit that had refused it.
    const amounts = only(this.#used, (unit) => this.#used[unit] !== this.#estimates[unit]);
    return { kind: "settle", amounts, estimates: this.#estimates };
  }

  #endAfter(delayMs: number): void {
    clearTimeout(this.#lateEnding);
    this.#lateEnding = inBackground(delayMs, () => void this.end());
  }

  #isOpen(method: string): boolean {
    if (this.#lease.hasEnded) {
      this.connection.warnOnce(`${method} was called after a response had ended, and is ignored.`);
    }
    return !this.#lease.hasEnded;
  }
}

function only(amounts: Amounts, isKept: (unit: string) => boolean): Amounts {
  return Object.fromEntries(Object.entries(amounts).filter(([unit]) => isKept(unit)));
}
