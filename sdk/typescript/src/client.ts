import { Checks, MAX_COST } from "./checks.js";
import type { CheckOptions, ReserveOptions, SubjectOptions } from "./checks.js";
import { Connection, type Health } from "./connection.js";
import { invalid, readInteger, TidegateError } from "./errors.js";
import { post, strangeAnswer, Unreachable, type Json } from "./http.js";
import type { Limits } from "./limits.js";
import { readOptions, type TidegateOptions } from "./options.js";
import { Authorizer, type IncomingRequest } from "./requests/authorizer.js";
import type { Decision } from "./requests/decision.js";
import type { Reservation } from "./reservation.js";
import { sleep, unlessAborted } from "./timers.js";
import { readAmounts } from "./units.js";
import { bareVerdict, verdictFrom, type Verdict, type WireVerdict } from "./verdict.js";

export interface WaitOptions extends CheckOptions {
  /** The longest that the call may wait in all. By default there is no bound. */
  timeoutMs?: number | undefined;
}

export interface VerifyOptions extends Pick<CheckOptions, "cost" | "amounts" | "signal"> {
  /** Whom a partner key acts for. */
  clientId?: string | undefined;
}

export interface Verification {
  /** This is about the key and its client. The limits are in `verdict`. */
  valid: boolean;
  /** Why it is not valid, such as `API_KEY_REVOKED`. */
  code: string | null;
  keyId: string | null;
  tenantId: string | null;
  externalId: string | null;
  plan: string | null;
  /** Null for an unrestricted key. */
  permissions: string[] | null;
  metadata: Record<string, unknown>;
  verdict: Verdict | null;
}

export interface NewEvent {
  tenantId: string;
  /** Such as `invoice.paid`. */
  type: string;
  data: unknown;
  /** A UUID. Publishing the same one again is harmless. */
  id?: string | undefined;
}

const PUBLISH_TIMEOUT_MS = 15_000;
const LONGEST_SLEEP_MS = 86_400_000; // A slow bucket can ask for more than a timer takes.

/** A client of one project on a Tidegate server. It needs no closing. */
export class Tidegate {
  readonly #connection: Connection;
  readonly #checks: Checks;
  readonly #authorizer: Authorizer;

  /** Nothing connects until the first call. */
  constructor(options: TidegateOptions = {}) {
    this.#connection = new Connection(readOptions(options));
    this.#checks = new Checks(this.#connection);
    this.#authorizer = new Authorizer(this.#connection);
  }

  /** Charges all of `limits`, or none of them. */
  check(limits: Limits, options: CheckOptions = {}): Promise<Verdict> {
    return this.#checks.check(limits, options);
  }

  /**
   * Makes a check that can be corrected later, and takes a slot of each concurrent limit.
   *
   * `amounts` are estimates, and are charged at once. The reservation renews itself until it ends.
   */
  reserve(limits: Limits, options: ReserveOptions = {}): Promise<Reservation> {
    return this.#checks.reserve(limits, options);
  }

  /**
   * Checks, and after each denial sleeps for exactly as long as it says and checks again.
   *
   * Returns the first allowed verdict, or a denial at once if waiting can't help in `timeoutMs`.
   */
  async wait(limits: Limits, options: WaitOptions = {}): Promise<Verdict> {
    const { timeoutMs = Infinity } = options;
    if (typeof timeoutMs !== "number" || !(timeoutMs >= 0)) {
      throw invalid("timeoutMs", "must be a number of milliseconds from 0 up");
    }
    const deadline = performance.now() + timeoutMs;
    for (;;) {
      const verdict = await this.check(limits, options);
      const waitMs = verdict.retryAfterMs;
      if (waitMs === null || performance.now() + waitMs > deadline) return verdict;
      await sleep(Math.min(waitMs, LONGEST_SLEEP_MS), options.signal);
    }
  }

  /** Forgets the usage of `limits`, whatever their units. Returns whether that worked. */
  reset(limits: Limits, options: SubjectOptions = {}): Promise<boolean> {
    return this.#checks.reset(limits, options);
  }

  /** Judges an API key and charges its limits. In an outage it throws LIMITER_UNAVAILABLE. */
  async verifyKey(key: string, options: VerifyOptions = {}): Promise<Verification> {
    const connection = this.#connection;
    const cost = readInteger("cost", options.cost ?? 1, 0, MAX_COST);
    const amounts = options.amounts && readAmounts(options.amounts);
    const body = { ...connection.project, key, client_id: options.clientId, cost, amounts };
    if (connection.isDown()) throw unavailable("it is not answering");
    const answer = await this.#call("/v1/keys/verify", body, "valid", options.signal);
    const wire = answer.verdict as WireVerdict | null;
    let verdict = wire && verdictFrom(wire);
    if (verdict) connection.noteMetered(verdict.metered);
    if (verdict?.metered === false) {
      connection.noteUncounted();
      verdict = bareVerdict(connection.settings.onFailure !== "closed", false, verdict.skipped);
    }
    const { valid, code, plan, permissions, metadata } = answer;
    const { key_id: keyId, tenant_id: tenantId, external_id: externalId } = answer;
    const caller = { keyId, tenantId, externalId, plan, permissions, metadata };
    return { valid, code, ...caller, verdict } as Verification;
  }

  /** Publishes an event for a tenant's webhooks. It is committed when this resolves. */
  async publish(event: NewEvent, options: { signal?: AbortSignal } = {}): Promise<{ id: string }> {
    const { tenantId, type, data, id } = event;
    const body = { tenant_id: tenantId, type, data, id, env: this.#connection.settings.env };
    const timeoutMs = Math.max(PUBLISH_TIMEOUT_MS, this.#connection.settings.timeoutMs);
    const answer = await this.#call("/v1/events", body, "id", options.signal, timeoutMs);
    return { id: answer.id as string };
  }

  /** Says whether checks are being counted, since when not, and how many were missed. */
  health(): Health {
    return this.#connection.health();
  }

  /** @internal The middleware's way in. */
  authorize(request: IncomingRequest): Promise<Decision> {
    return this.#authorizer.authorize(request);
  }

  /** These routes need the server's database, so their failure says nothing about checks. */
  async #call(path: string, body: Json, field: string, signal?: AbortSignal, timeoutMs?: number) {
    signal?.throwIfAborted();
    const calling = post(this.#connection.settings, path, JSON.stringify(body), timeoutMs);
    try {
      const answer = await unlessAborted(calling, signal);
      if (!(field in answer)) throw strangeAnswer();
      return answer;
    } catch (error) {
      throw error instanceof Unreachable ? unavailable(error.message) : error;
    }
  }
}

function unavailable(cause: string): TidegateError {
  return new TidegateError("LIMITER_UNAVAILABLE", `The Tidegate server is unavailable: ${cause}.`);
}
