// Ends a request's reservation with its response, for the frameworks on Node's own HTTP server.

import type { IncomingMessage, ServerResponse } from "node:http";
import type { ReadHeader } from "./incoming.js";
import type { Settlement } from "./settlement.js";

export function headerReader({ headers }: IncomingMessage): ReadHeader {
  return (name) => headers[name]?.toString();
}

export function setHeaders(response: ServerResponse, headers: Record<string, string>): void {
  for (const [name, value] of Object.entries(headers)) response.setHeader(name, value);
}

/** `replace` may change the response just before it ends, and then returns its new body. */
export function settleWithResponse(
  request: IncomingMessage,
  response: ServerResponse,
  settlement: Settlement,
  replace?: () => string | undefined,
): void {
  const end = response.end.bind(response) as (...given: unknown[]) => ServerResponse;
  let ending: Promise<unknown> | undefined;

  // The reservation ends first, so that the client's next request finds its slot free everywhere.
  response.end = (...given: unknown[]) => {
    const body = replace?.();
    const last = body === undefined ? given : [body];
    ending ??= settlement.end(response.statusCode);
    if (!ending) return end(...last);
    // Meanwhile the response must look finished, or the framework would answer a second time.
    if (!response.headersSent) response.writeHead(response.statusCode);
    Object.defineProperty(response, "writableEnded", { value: true, configurable: true });
    ending.then(() => end(...last)).catch((error: unknown) => response.destroy(error as Error));
    return response;
  };

  // A pipelined response has no socket yet, and would never hear that it closed.
  const closing = response.socket ? response : request.socket;
  if (request.socket.destroyed) settlement.disconnect();
  closing.once("close", () => {
    settlement.disconnect();
  });
}
