import { Webhook, WebhookVerificationError } from "standardwebhooks";
import { invalid, TidegateError } from "./errors.js";

export interface WebhookEvent<Data = unknown> {
  /** A delivery may be repeated, and then has the same id. */
  id: string;
  type: string;
  timestamp: string;
  data: Data;
}

type AnyHeaders = Headers | Record<string, string | string[] | undefined>;

/**
 * Returns a delivery's event, or throws UNAUTHENTICATED if its signature is wrong or too old.
 *
 * `body` must be the request's body as it arrived, and not parsed.
 */
export function verifyWebhook<Data = unknown>(
  body: string | Uint8Array | ArrayBuffer,
  headers: AnyHeaders,
  secret: string,
): WebhookEvent<Data> {
  const payload = body instanceof ArrayBuffer ? new Uint8Array(body) : body;
  if (typeof payload !== "string" && !ArrayBuffer.isView(payload)) {
    throw invalid("body", "must be the text or bytes that arrived, before any JSON parser");
  }
  if (typeof secret !== "string" || !/^whsec_[\w+/]+=*$/.test(secret.trim())) {
    throw invalid("secret", "must be the webhook's whsec_… secret");
  }
  const entries = Symbol.iterator in headers ? [...headers] : Object.entries(headers);
  const named = Object.fromEntries(entries.map(([name, value]) => [name, String(value ?? "")]));
  try {
    return new Webhook(secret.trim()).verify(payload, named) as WebhookEvent<Data>;
  } catch (error) {
    if (!(error instanceof WebhookVerificationError)) throw error;
    throw new TidegateError("UNAUTHENTICATED", `The webhook is not genuine: ${error.message}.`);
  }
}
