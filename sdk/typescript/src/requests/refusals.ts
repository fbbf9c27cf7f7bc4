import { TidegateError, type ErrorBody } from "../errors.js";

/** The response to send in place of the handler's. */
export interface Refusal {
  status: number;
  headers: Record<string, string>;
  body: ErrorBody;
}

/** Thrown in a handler whose `reserve` does not fit. The middleware sends it to the caller. */
export class ReserveRefused extends TidegateError implements Refusal {
  override name = "ReserveRefused";
  readonly status: number;
  readonly headers: Record<string, string>;
  readonly body: ErrorBody;

  constructor({ status, headers, body }: Refusal) {
    super(body.code, body.message, body.details);
    this.status = status;
    this.headers = headers;
    this.body = body;
    // Express logs the stack of each error that reaches it, and this one is no fault.
    this.stack = `${this.name}: ${this.message}`;
  }

  /** Hono answers an error that has this method with its result. */
  getResponse(): Response {
    return responseOf(this);
  }
}

export function responseOf({ status, headers, body }: Refusal): Response {
  return new Response(JSON.stringify(body), { status, headers });
}

export const UNAVAILABLE: Refusal = {
  status: 503,
  headers: { "Content-Type": "application/json", "Retry-After": "1" },
  body: { code: "LIMITER_UNAVAILABLE", message: "The rate limiter is unavailable.", details: {} },
};

/** A wrong secret key is the vendor's error, and must not read as the caller's 401. */
export const WRONG_SETUP: Refusal = {
  status: 500,
  headers: { "Content-Type": "application/json" },
  body: {
    code: "INTERNAL",
    message: "The rate limiter is set up wrongly. The application's log has the cause.",
    details: {},
  },
};
