// Sends the calls that are made at the same time in one request. No timer delays a lone call.

import type { Connection } from "./connection.js";
import { invalid, TidegateError } from "./errors.js";
import { post, strangeAnswer, Unreachable } from "./http.js";
import { unlessAborted } from "./timers.js";

export interface BatchRoute {
  path: string;
  /** The body up to the list of its items, such as `{"operations":`. */
  opening: string;
  /** The field of the answer that has a reply for each item. */
  replies: string;
  /** Runs after each answer. It may throw the error with which the whole batch is refused. */
  confirm?: () => Promise<void> | undefined;
}

interface Pending<Reply> {
  item: string;
  signal: AbortSignal | undefined;
  resolve: (reply: Reply | undefined) => void;
  reject: (error: unknown) => void;
}

// The server answers a body of up to 16 KB on its fast lane.
const MAX_BODY_LENGTH = 16_000;
const MAX_ITEMS = 128;
// With two, this process prepares one batch while the server decides another. A `fetch` costs
// more than many items do, so the second waits until it is worth sending.
const MAX_IN_FLIGHT = 2;
const WORTH_SENDING = 24;

export class Batcher<Reply> {
  #waiting: Pending<Reply>[] = [];
  #inFlight = 0;
  #isScheduled = false;

  constructor(
    private readonly connection: Connection,
    private readonly route: BatchRoute,
  ) {}

  /** Returns the reply to one item of JSON, or undefined in an outage. */
  send(item: string, signal?: AbortSignal): Promise<Reply | undefined> {
    const reply = new Promise<Reply | undefined>((resolve, reject) => {
      this.#waiting.push({ item: wellFormed(item), signal, resolve, reject });
    });
    this.#schedule();
    return unlessAborted(reply, signal);
  }

  #schedule(): void {
    if (this.#isScheduled) return;
    this.#isScheduled = true;
    queueMicrotask(() => {
      this.#isScheduled = false;
      this.#flush();
    });
  }

  #flush(): void {
    const { connection } = this;
    try {
      if (this.#waiting.length && connection.isDown()) {
        for (const each of this.#waiting.splice(0)) each.resolve(undefined);
      }
    } catch (error) {
      for (const each of this.#waiting.splice(0)) each.reject(error);
    }
    while (this.#maySend()) {
      const batch = this.#take();
      if (batch.length) void this.#exchange(batch);
    }
  }

  #maySend(): boolean {
    const { length } = this.#waiting;
    if (this.#inFlight === 0 || !this.connection.settings.batch) return length > 0;
    return this.#inFlight < MAX_IN_FLIGHT && length >= WORTH_SENDING;
  }

  #take(): Pending<Reply>[] {
    let count = 0;
    let length = this.route.opening.length;
    for (const { item } of this.#waiting) {
      length += item.length + 1;
      if (count === MAX_ITEMS || (count && length > MAX_BODY_LENGTH)) break;
      count++;
    }
    return this.#waiting.splice(0, count).filter((each) => !each.signal?.aborted);
  }

  async #exchange(batch: Pending<Reply>[]): Promise<void> {
    const { connection, route } = this;
    const body = `${route.opening}[${batch.map((each) => each.item).join(",")}]}`;
    this.#inFlight++;
    try {
      const replies = (await post(connection.settings, route.path, body))[route.replies];
      if (!Array.isArray(replies) || replies.length !== batch.length) throw strangeAnswer();
      await route.confirm?.();
      connection.noteAnswer();
      batch.forEach((each, index) => {
        each.resolve(replies[index] as Reply);
      });
    } catch (error) {
      this.#fail(batch, error as Unreachable | TidegateError);
    } finally {
      this.#inFlight--;
      this.#schedule();
    }
  }

  #fail(batch: Pending<Reply>[], error: Unreachable | TidegateError): void {
    if (error instanceof Unreachable) {
      this.connection.noteOutage(error);
      for (const each of batch) each.resolve(undefined);
    } else if (error.code === "VALIDATION_FAILED" || error.code === "REQUEST_BODY_TOO_LARGE") {
      this.#rejectInvalid(batch, error);
    } else {
      const refusal = this.connection.noteRefusal(error);
      for (const each of batch) each.reject(refusal);
    }
  }

  /** A 400 proves that nothing ran, so the items that it does not name go into the next batch. */
  #rejectInvalid(batch: Pending<Reply>[], error: TidegateError): void {
    const problems = (error.details.fieldErrors ?? {}) as Record<string, string[]>;
    const others = new Set(batch);
    for (const [path, [problem = ""]] of Object.entries(problems)) {
      const [, index, ...place] = path.split(".");
      const named = batch[Number(index)];
      if (named && others.delete(named)) named.reject(invalid(place.join("."), problem));
    }
    if (others.size < batch.length) this.#waiting.unshift(...others);
    else for (const each of batch) each.reject(error);
  }
}

/** Replaces each lone surrogate, for which the server would refuse the whole batch. */
function wellFormed(json: string): string {
  if (!json.includes("\\ud")) return json;
  return json.replace(/\\\\|\\ud[\da-f]{3}/g, (escape) => (escape === "\\\\" ? escape : "\ufffd"));
}
