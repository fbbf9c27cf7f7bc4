import { invalid, readInteger } from "./errors.js";

/** How much of each unit, such as `{ tokens: 500 }`. */
export type Amounts = Readonly<Record<string, number>>;

export const MAX_AMOUNT = 10 ** 15 - 1;
const MAX_UNITS = 32;

/** Says why `name` can't be the name of a unit, if it can't. */
export function unitProblem(name: string): string | undefined {
  if (!/^[a-z][a-z0-9_-]{0,23}$/.test(name) || name === "bucket") {
    return "must be 1 to 24 of a-z 0-9 _ -, starting with a letter, and not 'bucket'";
  }
  return /^(request|req|call)s?$/.test(name)
    ? "is not a unit, since `cost` counts requests"
    : undefined;
}

/** Returns a copy of valid amounts, since the caller may change its own while they are queued. */
export function readAmounts(given: unknown): Amounts {
  if (Object.prototype.toString.call(given) !== "[object Object]") {
    throw invalid("amounts", "must map units to amounts, such as { tokens: 500 }");
  }
  const entries = Object.entries(given as object);
  if (entries.length > MAX_UNITS) {
    throw invalid("amounts", `must hold at most ${MAX_UNITS} units, not ${entries.length}`);
  }
  const amounts: Record<string, number> = {};
  for (const [unit, amount] of entries) {
    const problem = unitProblem(unit);
    if (problem) throw invalid(`amounts.${unit.slice(0, 100)}`, `the name ${problem}`);
    amounts[unit] = readInteger(`amounts.${unit}`, amount, 0, MAX_AMOUNT);
  }
  return amounts;
}
