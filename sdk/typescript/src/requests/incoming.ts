// What every framework's middleware reads from a request, and adds to its response.

import type { Tidegate } from "../client.js";
import type { Amounts } from "../units.js";
import { Decision } from "./decision.js";

type Awaitable<T> = T | Promise<T>;

export interface MiddlewareOptions<Request> {
  /** Finds the API key. If it finds none, `Authorization` and `X-API-Key` are read. */
  readKey?: (request: Request) => Awaitable<string | null | undefined>;
  /** Estimates that replace or add to the route's own, and are charged with the request. */
  amounts?: (request: Request) => Awaitable<Amounts | undefined>;
}

/** Reads a header by its name in lower case. */
export type ReadHeader = (name: string) => string | undefined;

export interface RequestLine {
  method: string;
  /** The path as the client wrote it. It may have a query. */
  target: string;
  clientIp: string | undefined;
  header: ReadHeader;
}

const KEY_IN_AUTHORIZATION = /^(bearer|api-key|token) [ \t]*(.*)/i;
const LONGEST_KEY = 16_384;
export const EXPOSE = "Access-Control-Expose-Headers";
const EXPOSED =
  "X-RateLimit-Limit, X-RateLimit-Remaining, X-RateLimit-Reset, " +
  "RateLimit, RateLimit-Policy, Retry-After";

export async function decide<Request>(
  tidegate: Tidegate,
  options: MiddlewareOptions<Request>,
  request: Request,
  { method, target, clientIp, header }: RequestLine,
): Promise<Decision> {
  if (method === "OPTIONS" && isPreflight(header)) return new Decision();
  return tidegate.authorize({
    method,
    path: target.split("?", 1)[0] ?? "",
    clientIp,
    key: (options.readKey && asKey(await options.readKey(request))) || presentedKey(header),
    clientId: presentedClient(header),
    amounts: options.amounts && (await options.amounts(request)),
  });
}

/** A client can make a query or a body yield any value. That is a wrong key, and not a fault. */
function asKey(found: unknown): string {
  if (found == null) return "";
  return typeof found === "string" && found.length <= LONGEST_KEY ? found : "not a key";
}

/** Lets a browser read the limit headers. `exposed` is what the response lists already. */
export function withExposed(
  headers: Record<string, string>,
  origin: string | undefined,
  exposed: string | undefined,
): Record<string, string> {
  if (origin === undefined || !("X-RateLimit-Limit" in headers)) return headers;
  if (exposed?.includes(EXPOSED)) return headers;
  return { ...headers, [EXPOSE]: exposed ? `${exposed}, ${EXPOSED}` : EXPOSED };
}

/** A browser's preflight never has a body or credentials. */
export function isPreflight(header: ReadHeader): boolean {
  const has = (name: string): boolean => header(name) !== undefined;
  return (
    has("origin") &&
    has("access-control-request-method") &&
    (header("content-length") ?? "0") === "0" &&
    !["transfer-encoding", "authorization", "x-api-key"].some(has)
  );
}

/** Authorization may hold a token of the application's own, beside the key in X-API-Key. */
export function presentedKey(header: ReadHeader): string {
  const [, scheme, token = ""] = KEY_IN_AUTHORIZATION.exec(header("authorization") ?? "") ?? [];
  const isOwnKey = scheme?.toLowerCase() === "bearer" && token.startsWith("tg_");
  return asSent(isOwnKey ? token : (header("x-api-key") ?? "") || token);
}

export function presentedClient(header: ReadHeader): string | undefined {
  return asSent(header("x-client-id") ?? "") || undefined;
}

/** A header's bytes arrive as Latin-1, and clients send UTF-8. */
function asSent(value: string): string {
  if (/^[ -~]*$/.test(value)) return value;
  return new TextDecoder().decode(Uint8Array.from(value, (each) => each.charCodeAt(0)));
}
