// Works out what each call's failure means for later ones, and keeps the client's health.

import { TidegateError } from "./errors.js";
import { post, Unreachable, type Json } from "./http.js";
import type { Settings } from "./options.js";

export interface Health {
  metering: "metered" | "unmetered";
  lostAt: Date | null;
  /** How many checks and requests went uncounted since the client was made. */
  uncountedCalls: number;
}

export const OPERATIONS_PATH = "/v1/ratelimit/operations";
export const COOLDOWN_MS = 5_000;
const WARNING_INTERVAL_MS = 60_000;
const MAX_SINGLE_WARNINGS = 1_000;
const EFFECTS = {
  open: "pass uncounted",
  closed: "are refused",
  local: "are counted in this process only",
};
const PROBE = {
  key_id: "00000000-0000-0000-0000-000000000000",
  limits: [{ id: "probe", limit: 1, window_ms: 1_000, algorithm: "fixed", scope: "key" }],
};

export class Connection {
  /** The fields that name the project in a body. */
  readonly project: { project_id: string; env: string };
  #isDown = false;
  #hasJustAnswered = false;
  #setupError: TidegateError | undefined;
  #retryAt = 0;
  #lostAt: Date | null = null;
  #cause = "";
  #uncounted = 0;
  #warnAt = 0;
  #warned = new Set<string>();
  #firstLookUp: Promise<void> | undefined;
  #lookUpAt = 0;

  constructor(readonly settings: Settings) {
    this.project = { project_id: settings.projectId, env: settings.env };
  }

  /** Says whether calls are answered without the server. It throws if that has refused the client. */
  isDown(): boolean {
    if (this.#setupError && performance.now() < this.#retryAt) throw this.#setupError;
    if (this.#isDown) this.#probeWhenDue();
    return this.#isDown;
  }

  health(): Health {
    if (this.#lostAt && !this.#setupError) this.#probeWhenDue();
    const metering = this.#lostAt ? "unmetered" : "metered";
    return { metering, lostAt: this.#lostAt, uncountedCalls: this.#uncounted };
  }

  noteAnswer(): void {
    [this.#isDown, this.#hasJustAnswered, this.#setupError] = [false, true, undefined];
  }

  noteOutage(outage: Unreachable): void {
    if (!(outage.isBrokenConnection && this.#hasJustAnswered)) this.#isDown = true;
    this.#hasJustAnswered = false;
    this.loseMetering(outage.message);
  }

  /** Notes whether the server's counter store counted a call that the server answered. */
  noteMetered(metered: boolean): void {
    if (metered) this.#lostAt = null;
    else this.loseMetering("the Tidegate server's counter store has failed");
  }

  noteUncounted(): void {
    this.#uncounted++;
    if (performance.now() < this.#warnAt) return;
    this.#warnAt = performance.now() + WARNING_INTERVAL_MS;
    const effect = EFFECTS[this.settings.onFailure];
    this.settings.logger.warn(
      `Tidegate: Metering is off, so checks ${effect}. Cause: ${this.#cause}. ` +
        `Uncounted calls so far: ${this.#uncounted}.`,
    );
  }

  /** Logs that the server refuses this client, and returns the error that calls get for a while. */
  noteRefusal(refusal: TidegateError): TidegateError {
    const error = explained(refusal, this.settings.projectId);
    if (!this.#setupError || performance.now() >= this.#retryAt) {
      this.settings.logger.error(`Tidegate: No check can be made. ${error.message}`);
    }
    this.loseMetering(error.message);
    [this.#isDown, this.#setupError] = [false, error];
    return error;
  }

  warnOnce(message: string): void {
    if (this.#warned.has(message) || this.#warned.size >= MAX_SINGLE_WARNINGS) return;
    this.#warned.add(message);
    this.settings.logger.warn(`Tidegate: ${message}`);
  }

  /**
   * Finds a mistyped project id with an empty usage report, since a check does not look it up.
   *
   * Checks wait for the first try alone, because they must outlast the server's database.
   */
  confirmProject(): Promise<void> | undefined {
    if (performance.now() >= this.#lookUpAt) {
      const isFirst = this.#lookUpAt === 0;
      this.#lookUpAt = performance.now() + COOLDOWN_MS;
      const lookUp = this.#lookUpProject();
      if (isFirst) this.#firstLookUp = lookUp;
      lookUp.catch((error: unknown) => this.noteRefusal(error as TidegateError));
    }
    return this.#firstLookUp;
  }

  async #lookUpProject(): Promise<void> {
    const report = { batch_id: "gate-opened", project_id: this.settings.projectId, events: [] };
    try {
      await post(this.settings, "/v1/ingest", JSON.stringify(report));
      this.#lookUpAt = Infinity;
    } catch (error) {
      if (error instanceof Unreachable) return;
      this.#lookUpAt = 0;
      throw error;
    } finally {
      this.#firstLookUp = undefined;
    }
  }

  loseMetering(cause: string): void {
    this.#lostAt ??= new Date();
    this.#cause = cause;
    this.#retryAt = performance.now() + COOLDOWN_MS;
  }

  #probeWhenDue(): void {
    if (performance.now() < this.#retryAt) return;
    this.#retryAt = Infinity;
    const body = JSON.stringify({ operations: [{ ...this.project, ...PROBE }] });
    post(this.settings, OPERATIONS_PATH, body).then(
      (answer: Json) => {
        this.#retryAt = performance.now() + COOLDOWN_MS;
        if (!Array.isArray(answer.verdicts)) return;
        this.noteAnswer();
        this.noteMetered((answer.verdicts[0] as Json | undefined)?.metered === true);
      },
      (error: unknown) => {
        if (error instanceof TidegateError) this.noteRefusal(error);
        else this.noteOutage(error as Unreachable);
      },
    );
  }
}

function explained(error: TidegateError, projectId: string): TidegateError {
  if (error.code === "UNAUTHENTICATED" || error.code === "RATE_LIMITED") {
    const cause =
      error.code === "RATE_LIMITED"
        ? "too many authentications from this address have failed"
        : "it is mistyped or revoked";
    const message = `The Tidegate server refused this client's secret key: ${cause}.`;
    return new TidegateError("UNAUTHENTICATED", message);
  }
  const advice =
    error.code === "NOT_FOUND" ? " Check the id, and that every node runs release 0.2." : "";
  const message = `The Tidegate server refused a call for project ${projectId}. ${error.message}`;
  return new TidegateError(error.code, message + advice, error.details);
}
