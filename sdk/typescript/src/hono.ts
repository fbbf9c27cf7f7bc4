import type { Context, MiddlewareHandler } from "hono";
import type { Tidegate } from "./client.js";
import type { Call } from "./requests/decision.js";
import { decide, EXPOSE, withExposed, type MiddlewareOptions } from "./requests/incoming.js";
import { responseOf } from "./requests/refusals.js";
import type { Settlement } from "./requests/settlement.js";

declare module "hono" {
  interface ContextVariableMap {
    tidegate: Call;
  }
}

export interface Options extends MiddlewareOptions<Context> {
  /**
   * Finds the client's address, since Hono has no proxy settings. The default is the other end of
   * the connection, under @hono/node-server.
   */
  clientIp?: (c: Context) => string | undefined;
}

interface NodeSocket {
  remoteAddress?: string;
  destroyed: boolean;
  once(event: "close", listener: () => void): unknown;
}

interface NodeBindings {
  incoming?: { socket?: NodeSocket };
  outgoing?: unknown;
}

/** Enforces the project's policy. A handler finds the call in `c.var.tidegate`. */
export function middleware(tidegate: Tidegate, options: Options = {}): MiddlewareHandler {
  const { clientIp = peerOf } = options;
  return async (c, next) => {
    const decision = await decide(tidegate, options, c, {
      method: c.req.method,
      target: new URL(c.req.url).pathname,
      clientIp: clientIp(c),
      header: (name) => c.req.header(name),
    });
    const { refusal, settlement } = decision;
    c.set("tidegate", decision);
    if (refusal) c.res = responseOf(refusal);
    else await (settlement ? runWatched(c, next, settlement) : next());

    const refused = settlement?.refused;
    if (refused && c.res.status === 500) c.res = responseOf(refused);
    const headers = refused?.status === c.res.status ? refused.headers : decision.headers;
    addHeaders(c, headers);
    if (settlement && !settleWithWebSocket(c, settlement)) await settleWithBody(c, settlement);
  };
}

function peerOf(c: Context): string | undefined {
  return (c.env as NodeBindings | undefined)?.incoming?.socket?.remoteAddress;
}

function addHeaders(c: Context, headers: Record<string, string>): void {
  const all = withExposed(headers, c.req.header("origin"), c.res.headers.get(EXPOSE) ?? undefined);
  // A handler that reports on a check of its own keeps the one set of headers.
  const hasOwn = c.res.headers.has("X-RateLimit-Limit");
  const added = Object.entries(all).filter(
    ([name]) => name === EXPOSE || !(hasOwn || name === "Content-Type"),
  );
  // Hono copies the response for this, since one that came from `fetch` can't be changed.
  if (added[0]) c.header(...added[0]);
  for (const [name, value] of added) c.res.headers.set(name, value);
}

async function runWatched(c: Context, next: () => Promise<void>, settlement: Settlement) {
  const { signal } = c.req.raw;
  if (signal.aborted) settlement.disconnect();
  signal.addEventListener("abort", () => {
    settlement.disconnect();
  });
  try {
    await next();
  } catch (error) {
    await settlement.end(500);
    throw error;
  }
}

/** Returns whether the response accepts a WebSocket on Node, where that has no `outgoing`. */
function settleWithWebSocket(c: Context, settlement: Settlement): boolean {
  const { incoming, outgoing } = (c.env ?? {}) as NodeBindings;
  if (!incoming?.socket || outgoing || !c.req.header("upgrade") || !c.res.ok) return false;
  if (incoming.socket.destroyed) settlement.disconnect();
  incoming.socket.once("close", () => {
    settlement.disconnect();
  });
  return true;
}

/** The reservation ends before the body does, so that the client's next request finds it ended. */
async function settleWithBody(c: Context, settlement: Settlement): Promise<void> {
  const { body, status, headers } = c.res;
  if (!body || c.req.method === "HEAD") {
    await settlement.end(status);
    return;
  }
  const reader = body.getReader();
  let bytesLeft = Number(headers.get("Content-Length") ?? Infinity);
  const source: UnderlyingDefaultSource<Uint8Array> = {
    async pull(controller) {
      try {
        const { done, value } = await reader.read();
        bytesLeft -= value?.length ?? 0;
        // With a declared length, the client takes the last byte for the end.
        const isLast = done || (bytesLeft <= 0 && (await reader.read()).done);
        if (isLast && !isCancelled) await settlement.end(status);
        if (value) controller.enqueue(value);
        if (isLast) controller.close();
      } catch (error) {
        if (!isCancelled) await settlement.end(status);
        throw error;
      }
    },
    cancel(reason) {
      isCancelled = true;
      settlement.disconnect();
      return reader.cancel(reason);
    },
  };
  let isCancelled = false;
  // Reading one chunk ahead finds the end of a plain body, even if nobody reads the response.
  c.res = new Response(new ReadableStream(source, { highWaterMark: 2 }), c.res);
}
