// Makes one call to the server. Nothing here ever sends a request twice.

import { errorFrom, type ErrorBody } from "./errors.js";
import type { Settings } from "./options.js";
import { startTimeOut, unlessAborted } from "./timers.js";

/** An outage. The request may have arrived. */
export class Unreachable extends Error {
  constructor(
    message: string,
    /** A broken connection costs no wait, and the server may well be fine. */
    readonly isBrokenConnection = false,
  ) {
    super(message);
  }
}

export type Json = Record<string, unknown>;

/** Returns the answer's JSON. It throws `Unreachable`, or the TidegateError of a 4xx. */
export async function post(
  settings: Settings,
  path: string,
  body: string,
  timeoutMs = settings.timeoutMs,
): Promise<Json> {
  const controller = new AbortController();
  const stopTimeOut = startTimeOut(timeoutMs, () => {
    controller.abort();
  });
  let status: number, text: string;
  try {
    // A `fetch` that the application supplies may ignore the signal.
    const { signal } = controller;
    [status, text] = await unlessAborted(exchange(settings, path, body, signal), signal);
  } catch (error) {
    if (controller.signal.aborted) throw new Unreachable(`no reply in ${timeoutMs} ms`);
    throw new Unreachable(String((error instanceof Error && error.cause) || error), true);
  } finally {
    stopTimeOut();
  }
  const answer = parseObject(text);
  if (answer && status >= 200 && status < 300) return answer;
  if (!isErrorBody(answer)) throw strangeAnswer(status);
  if (status < 500 && status !== 408) throw errorFrom(answer);
  throw new Unreachable(`the server answered ${status} ${answer.code}`);
}

/** The answer may be a load balancer's page, while no server is behind it. */
export function strangeAnswer(status = 200): Unreachable {
  return new Unreachable(`the URL answered ${status}, and not as Tidegate does`);
}

async function exchange(
  settings: Settings,
  path: string,
  body: string,
  signal: AbortSignal,
): Promise<[number, string]> {
  const response = await (settings.fetch ?? fetch)(settings.root + path, {
    method: "POST",
    headers: { authorization: `Bearer ${settings.secretKey}`, "content-type": "application/json" },
    body,
    redirect: "manual",
    signal,
  });
  return [response.status, await response.text()];
}

function parseObject(text: string): Json | undefined {
  try {
    const value: unknown = JSON.parse(text);
    return typeof value === "object" && value !== null ? (value as Json) : undefined;
  } catch {
    return undefined;
  }
}

function isErrorBody(answer: Json | undefined): answer is Json & ErrorBody {
  const { code, message, details } = answer ?? {};
  return typeof code === "string" && typeof message === "string" && typeof details === "object";
}
