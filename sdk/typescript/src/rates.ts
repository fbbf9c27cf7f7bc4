// Reads rates such as `100/minute; 5 per 30s`. test/vectors.json holds this equal to Python's.

import { invalid } from "./errors.js";
import { MAX_AMOUNT, unitProblem } from "./units.js";

export type Period = "day" | "week" | "month" | "year";

export interface Rate {
  size: number;
  /** 0 for a concurrent limit, and for a calendar period. */
  windowMs: number;
  period?: Period;
  unit?: string | undefined;
  burst?: number | undefined;
}

const MAX_CHARACTERS = 1_000;
const MAX_SIZE = 1_000_000_000;
const [SECOND, MINUTE, HOUR, DAY] = [1_000, 60_000, 3_600_000, 86_400_000];
const PERIODS: [RegExp, number, Period?][] = [
  [/^(ms|msecs?|millis|milliseconds?)$/, 1],
  [/^(s|secs?|seconds?)$/, SECOND],
  [/^(m|mins?|minutes?)$/, MINUTE],
  [/^(h|hrs?|hours?)$/, HOUR],
  [/^(d|days?)$/, DAY, "day"],
  [/^(w|wks?|weeks?)$/, 7 * DAY, "week"],
  [/^(mos?|mon|mths?|months?)$/, 30 * DAY, "month"],
  [/^(y|yrs?|years?)$/, 365 * DAY, "year"],
];

const COUNT = String.raw`\d{1,3}(?:[,_ ]\d{3})+|\d+`;
const REQUESTS = "(?:requests?|reqs?|calls?)";
const EACH = " (?:an?|each|every) ";
// A unit needs a space before it, so that `10k/hour` is refused and not read as 10 of the unit `k`.
const RATE = new RegExp(
  `^(?<count>${COUNT})` +
    `(?: ?(?:${REQUESTS} ?)?(?:/|per)|(?: ${REQUESTS})?${EACH}` +
    `| (?<unit>[a-z_][^ /]*)(?: ?/| per|${EACH}))` +
    String.raw` ?(?<multiple>\d+)? ?(?<period>[a-z]+)?` +
    `(?:(?: ?, ?| )burst ?(?<burst>${COUNT}))?$`,
);
const CONCURRENT = new RegExp(`^(${COUNT}) concurrent(?: ${REQUESTS})?$`);
// Read as a unit, one of these would leave the limit skipped in every check.
const NOT_A_UNIT = /^(k|m|thousand|[bm]illion|per|times|concurrent)$/;
// A comma separates rates, except between the digits of a count and before a burst.
const DIGITS_AND_COMMAS = String.raw`\s*(?:\d+,(?=\d))*`;
const PART = new RegExp(
  String.raw`${DIGITS_AND_COMMAS}(?:burst${DIGITS_AND_COMMAS}|,(?=\s*burst)|[^;|,\n])*`,
  "gi",
);

/** Returns every rate in `text`, or throws an error that names `place` and the bad part. */
export function parseRates(text: string, place: string, byCalendar = false): Rate[] {
  if (text.length > MAX_CHARACTERS) {
    throw invalid(place, "a rate string has at most 1,000 characters");
  }
  const parts = (text.match(PART) ?? []).map((part) => part.trim().replace(/\s+/g, " "));
  const rates = parts.filter(Boolean).map((part) => parseRate(part, place, byCalendar));
  if (!rates.length) throw invalid(place, "the rate is empty; write one like '100/minute'");
  return rates;
}

/** Returns the window in its largest whole unit, such as `90s` or `1h`. */
export function windowName(windowMs: number): string {
  for (const [suffix, length] of Object.entries({ d: DAY, h: HOUR, m: MINUTE, s: SECOND })) {
    if (windowMs % length === 0) return `${windowMs / length}${suffix}`;
  }
  return `${windowMs}ms`;
}

function parseRate(part: string, place: string, byCalendar: boolean): Rate {
  const readCount = (name: string, digits: string, most: number): number => {
    const count = Number(digits.replace(/[,_ ]/g, ""));
    if (count >= 1 && count <= most) return count;
    throw invalid(place, `the ${name} in '${part}' must be from 1 to ${most.toLocaleString("en")}`);
  };

  const slots = CONCURRENT.exec(part.toLowerCase())?.[1];
  if (slots && !byCalendar) return { size: readCount("count", slots, MAX_SIZE), windowMs: 0 };
  const { count, unit, multiple, period, burst } = RATE.exec(part.toLowerCase())?.groups ?? {};
  if (!count || !(multiple ?? period) || NOT_A_UNIT.test(unit ?? "")) {
    const advice = "write one like '10,000/hour', '5 per 30s' or '8 concurrent'";
    throw invalid(place, `'${part}' is not a rate; ${advice}`);
  }
  const [, periodMs, named] = PERIODS.find(([spellings]) => spellings.test(period ?? "s")) ?? [];
  if (!periodMs) {
    const advice = "use second, minute, hour, day, week, month";
    throw invalid(place, `'${part}' has the unknown unit '${period ?? ""}'; ${advice}`);
  }
  if (unit && isSlipOfRequests(unit)) {
    throw invalid(place, `'${part}' has the unknown unit '${unit}'; did you mean 'requests'?`);
  }
  const problem = unit && unitProblem(unit);
  if (problem) throw invalid(place, `the unit in '${part}' ${problem}`);
  if (byCalendar) {
    if (!named || Number(multiple ?? 1) !== 1 || burst) {
      throw invalid(place, `'${part}' must be for one day, week, month or year, with no burst`);
    }
    return { size: readCount("count", count, MAX_AMOUNT), windowMs: 0, unit, period: named };
  }
  const windowMs = Number(multiple ?? 1) * periodMs;
  if (windowMs < SECOND || windowMs > 31 * DAY) {
    throw invalid(place, `the window in '${part}' must be from 1 second to 31 days`);
  }
  const most = unit ? MAX_AMOUNT : MAX_SIZE;
  const size = readCount("count", count, most);
  return { size, windowMs, unit, burst: burst ? readCount("burst", burst, most) : undefined };
}

/** Says whether one letter was added, dropped, changed or moved. */
function isSlipOfRequests(unit: string): boolean {
  if (!/^r\D{6,8}$/.test(unit)) return false;
  const shorter = (word: string): string[] => [
    word,
    ...Array.from(word, (_, at) => word.slice(0, at) + word.slice(at + 1)),
  ];
  return shorter(unit).some((each) => shorter("requests").includes(each));
}
