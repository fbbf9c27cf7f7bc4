/** Any error that Tidegate raises. `code` is stable, and `message` is for people. */
export class TidegateError extends Error {
  override name = "TidegateError";

  constructor(
    readonly code: string,
    message: string,
    readonly details: Record<string, unknown> = {},
  ) {
    super(message);
  }
}

/** An error as the server sends it, and as a refused caller gets it. */
export interface ErrorBody {
  code: string;
  message: string;
  details: Record<string, unknown>;
}

export function errorFrom({ code, message, details }: ErrorBody): TidegateError {
  return new TidegateError(code, message, details);
}

export function invalid(place: string, problem: string): TidegateError {
  return new TidegateError("VALIDATION_FAILED", `${place}: ${problem}`, {
    fieldErrors: { [place]: [problem] },
  });
}

export function readInteger(place: string, value: unknown, least: number, most: number): number {
  if (typeof value === "number" && Number.isInteger(value) && value >= least && value <= most) {
    return value;
  }
  const [from, to] = [least.toLocaleString("en"), most.toLocaleString("en")];
  throw invalid(place, `must be an integer from ${from} to ${to}`);
}
