// Checks, reservations and resets of limits that the application gives.

import { bytesToHex } from "@noble/hashes/utils";
import { Batcher } from "./batcher.js";
import { OPERATIONS_PATH, type Connection } from "./connection.js";
import { invalid, readInteger } from "./errors.js";
import { DEFAULT_LEASE_MS, Lease, type Adjustment } from "./lease.js";
import { compileLimits, type Limits, type WireLimit } from "./limits.js";
import { LocalCounters, LocalHold, type Counted } from "./local/counters.js";
import { Reservation } from "./reservation.js";
import { subjectsIn } from "./subjects.js";
import { unlessAborted } from "./timers.js";
import { readAmounts, type Amounts } from "./units.js";
import { bareVerdict, verdictFrom, type Verdict, type WireVerdict } from "./verdict.js";

export interface SubjectOptions {
  /** Whom the key limits count. Without it they are skipped. */
  key?: string | null | undefined;
  /** Whom the tenant limits count. Without it they are skipped. */
  tenant?: string | null | undefined;
  /** Stops the wait. A call that has already been sent may still be charged. */
  signal?: AbortSignal | undefined;
}

export interface CheckOptions extends SubjectOptions {
  /** What each limit with no unit is charged. The default is 1, and 0 only looks. */
  cost?: number | undefined;
  /** What each limit with a unit is charged. A limit whose unit is missing is skipped. */
  amounts?: Amounts | undefined;
}

export interface ReserveOptions extends CheckOptions {
  /** If this process dies, the slots are free again within this time. The default is 30,000. */
  leaseMs?: number | undefined;
}

/** What the operations on one subject's limits have in common. */
interface Target extends Counted {
  /** The start of an operation's JSON, without its closing brace. */
  opening: string;
  all: WireLimit[];
}

export const MAX_COST = 1_000;
// With this, an amend reserves afresh if the store has lost the reservation.
const NOTHING_CHARGED = { at_ms: 0, charged: {} };

export class Checks {
  readonly #batcher: Batcher<WireVerdict>;
  readonly #uuidOf: (subject: string) => string;
  readonly #opening: string;
  readonly #local: LocalCounters | undefined;

  constructor(private readonly connection: Connection) {
    this.#batcher = new Batcher(connection, {
      path: OPERATIONS_PATH,
      opening: '{"operations":',
      replies: "verdicts",
      confirm: () => connection.confirmProject(),
    });
    this.#uuidOf = subjectsIn(connection.settings.namespace);
    this.#opening = JSON.stringify(connection.project).slice(0, -1);
    if (connection.settings.onFailure === "local") this.#local = new LocalCounters();
  }

  async check(limits: Limits, options: CheckOptions): Promise<Verdict> {
    const target = this.#target(limits, options);
    const cost = readInteger("cost", options.cost ?? 1, 0, MAX_COST);
    const amounts = options.amounts === undefined ? undefined : readAmounts(options.amounts);
    for (const limit of target.limits) {
      if (cost && limit.algorithm === "concurrent") {
        const place = `limits.${target.all.indexOf(limit)}`;
        throw invalid(place, "is concurrent, and only a reservation can take a slot");
      }
      if (!hasAmount(limit, amounts)) {
        const unit = String(limit.unit);
        this.connection.warnOnce(`A check gave no amount of ${unit}, so its limits were skipped.`);
      }
    }
    const reply = await this.#send(target, { cost, amounts }, options.signal);
    const countHere = () => this.#local?.check(target, cost, amounts);
    return this.#verdict(reply, target, amounts, countHere, cost === 0);
  }

  async reserve(limits: Limits, options: ReserveOptions): Promise<Reservation> {
    const target = this.#target(limits, options);
    const cost = readInteger("cost", options.cost ?? 1, 1, MAX_COST);
    const amounts = readAmounts(options.amounts ?? {});
    const leaseMs = readInteger("leaseMs", options.leaseMs ?? DEFAULT_LEASE_MS, 1_000, 3_600_000);
    const id = bytesToHex(crypto.getRandomValues(new Uint8Array(12)));
    const hold = { reservation_id: id, lease_ms: leaseMs };
    const adjust = (step: Adjustment) => this.#send(target, { ...hold, ...step });
    const { signal } = options;
    signal?.throwIfAborted();

    const reserving = async (): Promise<Reservation> => {
      const wasDown = this.connection.isDown();
      const reply = await this.#send(target, { kind: "reserve", cost, amounts, ...hold });
      const local = this.#local && new LocalHold(this.#local, target);
      const verdict = this.#verdict(reply, target, amounts, () => local?.reserve(cost, amounts));
      // A reserve that went unanswered may still be applied, so it needs an ending too.
      const mayBeHeld = verdict.metered ? verdict.allowed : !wasDown;
      const lease = mayBeHeld ? new Lease(this.connection, adjust, leaseMs) : undefined;
      const end = async (ending: Adjustment): Promise<boolean> => {
        local?.end(ending.amounts);
        return (await lease?.end(ending)) ?? false;
      };
      if (!verdict.allowed || signal?.aborted) void end({ kind: "cancel" });
      const amend = async (estimates: Amounts): Promise<Verdict> => {
        const fields = { kind: "amend", amounts: estimates, ...hold, prior: NOTHING_CHARGED };
        const amended = verdict.metered ? await this.#send(target, fields) : undefined;
        return this.#verdict(amended, target, estimates, () => local?.amend(estimates));
      };
      return new Reservation(verdict, amend, end);
    };
    return unlessAborted(reserving(), signal);
  }

  async reset(limits: Limits, options: SubjectOptions): Promise<boolean> {
    const target = this.#target(limits, options);
    const reply = await this.#send(target, { kind: "reset" }, options.signal);
    this.#local?.reset(target);
    return reply?.metered ?? false;
  }

  #target(limits: Limits, given: SubjectOptions): Target {
    const { limits: all, json } = compileLimits(limits);
    if (!all[0]) throw invalid("limits", "must hold at least one limit");
    const [key, tenant] = [this.#subject("key", given.key), this.#subject("tenant", given.tenant)];
    const subjects = (key ? `,"key_id":"${key}"` : "") + (tenant ? `,"tenant_id":"${tenant}"` : "");
    const withSubject = all.filter(({ scope }) => (scope === "tenant" ? tenant : key));
    if (!withSubject.length) {
      throw invalid(all[0].scope, `no limit has its subject; pass \`${all[0].scope}\``);
    }
    const opening = `${this.#opening}${subjects},"limits":${json}`;
    return { opening, all, limits: withSubject, key, tenant };
  }

  #subject(scope: string, subject: unknown): string | null {
    if (subject == null) return null;
    if (typeof subject !== "string") {
      throw invalid(scope, `must be a string, not ${typeof subject}; pass String(…)`);
    }
    return this.#uuidOf(subject);
  }

  #send(target: Target, fields: object, signal?: AbortSignal): Promise<WireVerdict | undefined> {
    return this.#batcher.send(`${target.opening},${JSON.stringify(fields).slice(1)}`, signal);
  }

  /** This client's `onFailure` answers whatever was not counted, whatever the server's says. */
  #verdict(
    reply: WireVerdict | undefined,
    target: Target,
    amounts: Amounts | undefined,
    countHere: () => WireVerdict | undefined,
    isPeek = false,
  ) {
    if (reply) this.connection.noteMetered(reply.metered);
    if (reply?.metered) return verdictFrom(reply, isPeek);
    this.connection.noteUncounted();
    const counted = target.limits.filter((limit) => hasAmount(limit, amounts));
    const skipped = target.all.filter((limit) => !counted.includes(limit)).map(({ id }) => id);
    const local = countHere();
    if (local) return verdictFrom({ ...local, skipped }, isPeek);
    const isOpen = this.connection.settings.onFailure === "open";
    return bareVerdict(isOpen || counted.every((limit) => limit.shadow), false, skipped);
  }
}

function hasAmount({ unit }: WireLimit, amounts: Amounts = {}): boolean {
  return !unit || Object.hasOwn(amounts, unit);
}
