// Counts one limit in this process. A differential test holds this equal to Python's memory store.

import type { WireLimit } from "../limits.js";

export interface Reading {
  used: number;
  /** When all of the limit is back. */
  resetAt: number;
}

/** An amount that a counter holds. */
export interface Charge {
  amount: number;
  /** Gives back as much of `amount` as the counter still holds. */
  refund(amount: number, now: number): void;
}

export interface Counter {
  read(now: number): Reading;
  /** Returns the milliseconds until `excess` more has come back. Call `read` first. */
  waitFor(excess: number, now: number): number;
  charge(limit: WireLimit, amount: number, now: number): Charge;
}

interface Entry {
  expiry: number;
  amount: number;
}

const DAY = 86_400_000;
/** Midnight on 1 January 2001, which was a Monday. */
const DEFAULT_ANCHOR = 978_307_200_000;
/** Charges in the same sixtieth of a sliding window merge, which bounds its log. */
const SLOTS = 60;
/** Nobody knows when a slot will be free, so a denial can only suggest when to try again. */
const HINTED_WAIT_MS = 1_000;

export function newCounter({ algorithm }: WireLimit): Counter {
  if (algorithm === "concurrent") return new Slots();
  return algorithm === "bucket" ? new Bucket() : new Log();
}

/** Returns the start and the end of the window in which a charge at `now` falls. */
export function windowAt(limit: WireLimit, now: number): [number, number] {
  const { period, window_ms: windowMs = 0 } = limit;
  if (!period) {
    const start = limit.algorithm === "fixed" ? now - (now % windowMs) : now;
    return [start, start + windowMs];
  }
  const anchor = new Date(limit.anchor ?? DEFAULT_ANCHOR);
  const first = anchor.setUTCSeconds(0, 0);
  if (period === "day" || period === "week") {
    const length = period === "day" ? DAY : 7 * DAY;
    const start = first + Math.floor((now - first) / length) * length;
    return [start, start + length];
  }
  const year = new Date(now).getUTCFullYear();
  const boundary = (month: number): number => {
    const lastDay = new Date(Date.UTC(year, month + 1, 0)).getUTCDate();
    return Date.UTC(year, month, Math.min(anchor.getUTCDate(), lastDay)) + (first % DAY);
  };
  const month = (period === "month" ? new Date(now) : anchor).getUTCMonth();
  const [near, step] = [boundary(month), period === "month" ? 1 : 12];
  return near <= now ? [near, boundary(month + step)] : [boundary(month - step), near];
}

/** A sliding, fixed or calendar window: amounts in the order in which they expire. */
class Log implements Counter {
  #entries: Entry[] = [];

  read(now: number): Reading {
    this.#entries = this.#entries.filter(({ expiry, amount }) => amount && expiry > now);
    const used = this.#entries.reduce((sum, { amount }) => sum + amount, 0);
    return { used, resetAt: this.#entries.at(-1)?.expiry ?? now };
  }

  waitFor(excess: number, now: number): number {
    return (this.#entries.find(({ amount }) => (excess -= amount) <= 0)?.expiry ?? now) - now;
  }

  charge(limit: WireLimit, amount: number, now: number): Charge {
    const [start, expiry] = windowAt(limit, now);
    const slotOf = (time: number) =>
      limit.limit > SLOTS ? Math.floor((time * SLOTS) / (expiry - start)) : time;
    const newest = this.#entries.at(-1);
    const entry =
      newest && slotOf(newest.expiry) >= slotOf(expiry) ? newest : { expiry, amount: 0 };
    if (entry !== newest) this.#entries.push(entry);
    entry.expiry = Math.max(entry.expiry, expiry);
    entry.amount += amount;
    const refund = (back: number, at: number): void => {
      if (at < expiry) entry.amount -= back;
    };
    return { amount, refund };
  }
}

/** A unit has as many parts as the window has milliseconds, so that refills are whole. */
class Bucket implements Counter {
  #lackingParts = 0;
  #at = 0;
  #partsPerUnit = 1;
  #partsPerMs = 1;

  read(now: number): Reading {
    const refilled = Math.max(now - this.#at, 0) * this.#partsPerMs;
    [this.#lackingParts, this.#at] = [Math.max(this.#lackingParts - refilled, 0), now];
    const resetAt = now + Math.ceil(this.#lackingParts / this.#partsPerMs);
    return { used: Math.ceil(this.#lackingParts / this.#partsPerUnit), resetAt };
  }

  waitFor(excess: number, now: number): number {
    const kept = (this.read(now).used - excess) * this.#partsPerUnit;
    return Math.ceil((this.#lackingParts - kept) / this.#partsPerMs);
  }

  charge(limit: WireLimit, amount: number, now: number): Charge {
    this.read(now);
    [this.#partsPerUnit, this.#partsPerMs] = [limit.window_ms ?? 1, limit.limit];
    this.#lackingParts += amount * this.#partsPerUnit;
    const refund = (back: number, at: number): void => {
      this.read(at);
      const notYetRefilled = back * this.#partsPerUnit - (at - now) * this.#partsPerMs;
      this.#lackingParts = Math.max(this.#lackingParts - Math.max(notYetRefilled, 0), 0);
    };
    return { amount, refund };
  }
}

class Slots implements Counter {
  #taken = 0;

  read(now: number): Reading {
    return { used: this.#taken, resetAt: this.#taken ? now + HINTED_WAIT_MS : now };
  }

  waitFor(): number {
    return HINTED_WAIT_MS;
  }

  charge(): Charge {
    this.#taken++;
    return { amount: 1, refund: () => (this.#taken -= 1) };
  }
}
