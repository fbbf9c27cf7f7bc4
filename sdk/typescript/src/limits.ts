// Turns the limits that a caller gives into those that the server takes. The server validates them.

import { cached } from "./cached.js";
import { invalid } from "./errors.js";
import { parseRates, windowName, type Period, type Rate } from "./rates.js";
import { digest } from "./subjects.js";

export type Scope = "key" | "tenant";
export type Algorithm = "sliding" | "fixed" | "bucket" | "concurrent" | "calendar";

interface LimitOptions {
  /** Whom it counts. The default is `key`. */
  scope?: Scope;
  algorithm?: Algorithm;
  /** Replaces the check's cost for this limit. */
  cost?: number;
  /** Counts and reports, but never refuses. */
  shadow?: boolean;
}

/** One rate with options, as Python's `Limit.parse` takes them. */
export interface RateLimit extends LimitOptions {
  rate: string;
  /** With a name, a new size keeps the usage so far. */
  name?: string;
}

/** A limit with every field written out. */
export interface ExplicitLimit extends LimitOptions {
  id: string;
  limit: number;
  windowMs?: number;
  burst?: number;
  unit?: string;
  period?: Period;
  anchor?: string | Date;
}

export type Limit = string | RateLimit | ExplicitLimit;
export type Limits = Limit | readonly Limit[];

export interface WireLimit {
  id: string;
  limit: number;
  window_ms?: number | undefined;
  algorithm: Algorithm;
  scope: Scope;
  cost?: number | undefined;
  burst?: number | undefined;
  unit?: string | undefined;
  shadow?: boolean | undefined;
  period?: Period | undefined;
  anchor?: string | Date | undefined;
}

export interface LimitSet {
  limits: WireLimit[];
  json: string;
}

const LONGEST_ID = 64;
const RULE = "must be a rate such as '100/minute', or an object with a `rate` or an `id`";
const OPTIONS = ["scope", "algorithm", "cost", "shadow"];
const RATE_FIELDS = [...OPTIONS, "rate", "name"];
const EXPLICIT_FIELDS = [
  ...OPTIONS,
  "id",
  "limit",
  "windowMs",
  "burst",
  "unit",
  "period",
  "anchor",
];

const compiled = cached(4_096, (text): LimitSet => {
  const given: unknown = JSON.parse(text);
  const limits = Array.isArray(given)
    ? given.flatMap((each, index) => readLimit(each, `limits.${index}`))
    : readLimit(given, "limits");
  return { limits, json: JSON.stringify(limits) };
});

export function compileLimits(given: Limits | undefined): LimitSet {
  return compiled(JSON.stringify(given ?? null));
}

function readLimit(given: unknown, place: string): WireLimit[] {
  if (typeof given === "string") return parseRates(given, place).map((rate) => fromRate(rate, {}));
  if (typeof given !== "object" || given === null) throw invalid(place, RULE);
  // The server ignores a field that it doesn't know, so a typo would silently change the limit.
  const known = "rate" in given ? RATE_FIELDS : EXPLICIT_FIELDS;
  const unknown = Object.keys(given).find((field) => !known.includes(field));
  if (unknown) throw invalid(`${place}.${unknown}`, `is not one of ${known.join(", ")}`);
  if (!("rate" in given)) {
    const { windowMs, ...fields } = given as ExplicitLimit;
    return [{ algorithm: "sliding", scope: "key", ...fields, window_ms: windowMs }];
  }
  if (typeof given.rate !== "string") throw invalid(place, RULE);
  const byCalendar = "algorithm" in given && given.algorithm === "calendar";
  const [rate, ...others] = parseRates(given.rate, `${place}.rate`, byCalendar);
  if (!rate || others.length) {
    throw invalid(`${place}.rate`, `'${given.rate}' holds several rates; give them one by one`);
  }
  return [fromRate(rate, given as RateLimit)];
}

function fromRate(rate: Rate, options: Partial<RateLimit>): WireLimit {
  const implied = rate.burst ? "bucket" : rate.windowMs ? "sliding" : "concurrent";
  const { algorithm = implied, scope = "key", cost, shadow, name } = options;
  const limit = {
    limit: rate.size,
    window_ms: rate.windowMs || undefined,
    algorithm,
    scope,
    cost,
    burst: rate.burst ?? (algorithm === "bucket" ? rate.size : undefined),
    unit: rate.unit,
    period: rate.period,
    shadow: shadow === false ? undefined : shadow,
  };
  return { id: generatedId(limit, name), ...limit };
}

/** The id names the limit's counter, so it is a stored format. */
function generatedId(limit: Omit<WireLimit, "id">, givenName: string | undefined): string {
  const { algorithm, burst, window_ms: windowMs } = limit;
  const name = givenName ?? `${limit.scope}-${limit.limit}${burst ? `.${burst}` : ""}`;
  const span = windowMs ? windowName(windowMs) : (limit.period ?? algorithm);
  const window = `.${span}`;
  const isWindow = algorithm === "sliding" || algorithm === "fixed";
  const kind = [limit.unit, algorithm !== span && !isWindow && algorithm].filter(Boolean).join(".");
  if (isWindow && !kind && !limit.shadow) return name + window;
  const stem = [limit.shadow && "shadow", name, kind].filter(Boolean).join("-");
  if (stem.length + window.length <= LONGEST_ID) return stem + window;
  const ending = `-${digest(stem).slice(0, 8)}${window}`;
  return stem.slice(0, LONGEST_ID - ending.length) + ending;
}
