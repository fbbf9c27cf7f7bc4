/// <reference lib="esnext.disposable" preserve="true" />

import type { Adjustment } from "./lease.js";
import { readAmounts, type Amounts } from "./units.js";
import { bareVerdict, type Verdict } from "./verdict.js";

/**
 * A check that can be corrected later. It holds its slots until it is settled or cancelled.
 *
 * With `await using`, leaving the block settles it at its estimates. Only the first ending counts,
 * and an outage makes none of them reject.
 */
export class Reservation implements AsyncDisposable {
  readonly allowed: boolean;
  readonly #amend: (amounts: Amounts) => Promise<Verdict>;
  readonly #end: (ending: Adjustment) => Promise<boolean>;
  #hasEnded: boolean;

  /** @internal */
  constructor(
    /** The verdict on the reserve itself, which says why if it was denied. */
    readonly verdict: Verdict,
    amend: (amounts: Amounts) => Promise<Verdict>,
    end: (ending: Adjustment) => Promise<boolean>,
  ) {
    this.allowed = verdict.allowed;
    this.#amend = amend;
    this.#end = end;
    this.#hasEnded = !verdict.allowed;
  }

  /** Replaces or adds estimates, if they fit. A denial changes nothing. */
  async amend(amounts: Amounts): Promise<Verdict> {
    const estimates = readAmounts(amounts);
    if (!this.#hasEnded) return this.#amend(estimates);
    return this.allowed ? bareVerdict(false, this.verdict.metered) : this.verdict;
  }

  /**
   * Frees the slots, and replaces the estimates of these units with what was really used.
   * Returns whether the server applied it.
   */
  async settle(amounts: Amounts = {}): Promise<boolean> {
    const used = readAmounts(amounts);
    this.#hasEnded = true;
    return this.#end({ kind: "settle", amounts: used });
  }

  /** Frees the slots, and gives back the cost and amounts. Returns whether that was applied. */
  async cancel(): Promise<boolean> {
    this.#hasEnded = true;
    return this.#end({ kind: "cancel" });
  }

  async [Symbol.asyncDispose](): Promise<void> {
    await this.settle();
  }
}
