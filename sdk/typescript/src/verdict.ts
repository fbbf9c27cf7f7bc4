import type { Scope } from "./limits.js";

/** One limit as it stands after a check. A bucket's `remaining` is out of its `burst`. */
export interface LimitState {
  id: string;
  scope: Scope;
  limit: number;
  /** 0 for a concurrent limit. */
  windowMs: number;
  allowed: boolean;
  remaining: number;
  resetAfterMs: number;
  burst: number | null;
  unit: string | null;
  shadow: boolean;
}

/** Says whether a check passed, and why. */
export interface Verdict {
  allowed: boolean;
  /** False if the check was not counted, and `onFailure` answered it. */
  metered: boolean;
  /** The counter store's clock at the decision. Waits count from it. */
  nowMs: number;
  /** The id of the refusing limit with the longest wait. */
  deniedBy: string | null;
  shadowDeniedBy: string[];
  /** When the same check would pass. Null if it did, or if waiting can't help. */
  retryAfterMs: number | null;
  limits: LimitState[];
  /** The ids of the limits whose subject or amount was not given. */
  skipped: string[];
  /** Response headers to pass on to the caller. */
  headers: Record<string, string>;
}

export interface WireVerdict {
  allowed: boolean;
  metered: boolean;
  now_ms: number;
  denied_by: string | null;
  shadow_denied_by: string[];
  retry_after_ms: number | null;
  limits: WireState[];
  skipped: string[];
  /** The verdicts of a batch have none. */
  headers?: Record<string, string>;
  applied?: boolean;
}

export interface WireState extends Pick<
  LimitState,
  "id" | "scope" | "limit" | "allowed" | "remaining"
> {
  window_ms: number;
  reset_after_ms: number;
  burst?: number | undefined;
  unit?: string | undefined;
  shadow?: boolean | undefined;
}

export function verdictFrom(wire: WireVerdict, isPeek = false): Verdict {
  return {
    allowed: wire.allowed,
    metered: wire.metered,
    nowMs: wire.now_ms,
    deniedBy: wire.denied_by,
    shadowDeniedBy: wire.shadow_denied_by,
    retryAfterMs: wire.retry_after_ms,
    limits: wire.limits.map((state) => ({
      id: state.id,
      scope: state.scope,
      limit: state.limit,
      windowMs: state.window_ms,
      allowed: state.allowed,
      remaining: state.remaining,
      resetAfterMs: state.reset_after_ms,
      burst: state.burst ?? null,
      unit: state.unit ?? null,
      shadow: state.shadow ?? false,
    })),
    skipped: wire.skipped,
    headers: wire.headers ?? headersOf(wire, isPeek),
  };
}

/** Returns a verdict for which no counter was read. */
export function bareVerdict(allowed: boolean, metered: boolean, skipped: string[] = []): Verdict {
  return {
    allowed,
    metered,
    nowMs: Date.now(),
    deniedBy: null,
    shadowDeniedBy: [],
    retryAfterMs: null,
    limits: [],
    skipped,
    headers: {},
  };
}

/** Describes the refusing limit, or else the limit on requests with the least remaining. */
function headersOf(wire: WireVerdict, isPeek: boolean): Record<string, string> {
  const enforced = wire.limits.filter((state) => !state.shadow);
  let least: WireState | undefined;
  for (const state of enforced) {
    if (!state.unit && state.window_ms && state.remaining < (least?.remaining ?? Infinity)) {
      least = state;
    }
  }
  const headline = enforced.find((state) => state.id === wire.denied_by) ?? least ?? enforced[0];
  if (!headline) return {};
  const waitMs = wire.retry_after_ms ?? headline.reset_after_ms;
  const seconds = Math.ceil(waitMs / 1000);
  const headers: Record<string, string> = {
    "X-RateLimit-Limit": `${headline.burst ?? headline.limit}`,
    "X-RateLimit-Remaining": `${headline.remaining}`,
    "X-RateLimit-Reset": `${Math.ceil((wire.now_ms + waitMs) / 1000)}`,
    "RateLimit-Policy": enforced.map(policyItem).join(", "),
    RateLimit: `"${headline.id}";r=${headline.remaining};t=${seconds}`,
  };
  if (wire.retry_after_ms !== null && !isPeek) headers["Retry-After"] = `${seconds}`;
  return headers;
}

function policyItem({ id, limit, window_ms: windowMs, unit }: WireState): string {
  if (!windowMs) return `"${id}";q=${limit};qu="concurrent-requests"`;
  const item = `"${id}";q=${limit};w=${Math.ceil(windowMs / 1000)}`;
  return unit ? `${item};tidegate-unit="${unit}"` : item;
}
