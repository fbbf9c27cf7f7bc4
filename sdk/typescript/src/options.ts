import { invalid } from "./errors.js";
import { isUuid } from "./subjects.js";

export interface Logger {
  warn(message: string): void;
  error(message: string): void;
}

export interface TidegateOptions {
  /** The server's address. The default is TIDEGATE_URL. */
  url?: string | URL | undefined;
  /** A `runtime` secret key. The default is TIDEGATE_SECRET_KEY. */
  secretKey?: string | undefined;
  /** The default is TIDEGATE_PROJECT_ID. */
  projectId?: string | undefined;
  env?: "live" | "test";
  /** Keeps the subjects of applications that share a project apart, as in Python. */
  namespace?: string;
  /** How long a call may take. The default is 500. */
  timeoutMs?: number;
  /** While the server can't count checks, they pass (the default), are refused, or count here. */
  onFailure?: "open" | "closed" | "local";
  /** False keeps a call from waiting for another, on runtimes that tie I/O to one request. */
  batch?: boolean;
  fetch?: (url: string, init: RequestInit) => Promise<Response>;
  /** The default is `console`. */
  logger?: Logger;
}

export type Settings = ReturnType<typeof readOptions>;

const URL_RULE =
  "must be like https://limits.example or http://127.0.0.1:8470, with no user or query, " +
  "given here or in TIDEGATE_URL";

/** Validates the options. No error repeats the URL or the key. */
export function readOptions(options: TidegateOptions) {
  const { env = "live", namespace = "default", timeoutMs = 500, onFailure = "open" } = options;
  const root = readUrl(givenOrSet(options.url, "TIDEGATE_URL"));
  const secretKey = givenOrSet(options.secretKey, "TIDEGATE_SECRET_KEY");
  const projectId = givenOrSet(options.projectId, "TIDEGATE_PROJECT_ID").toLowerCase();
  if (!/^krsk_[!-~]+$/.test(secretKey)) {
    throw invalid("secretKey", "must be a krsk_… key, given here or in TIDEGATE_SECRET_KEY");
  }
  if (!isUuid(projectId)) {
    throw invalid("projectId", "must be a UUID, given here or in TIDEGATE_PROJECT_ID");
  }
  if (!["live", "test"].includes(env)) throw invalid("env", "must be 'live' or 'test'");
  if (typeof namespace !== "string") throw invalid("namespace", "must be a string");
  if (!(Number.isFinite(timeoutMs) && timeoutMs > 0 && timeoutMs < 2 ** 31)) {
    throw invalid("timeoutMs", "must be a number of milliseconds above 0");
  }
  if (!["open", "closed", "local"].includes(onFailure)) {
    throw invalid("onFailure", "must be 'open', 'closed' or 'local'");
  }
  return {
    root,
    secretKey,
    projectId,
    env,
    namespace,
    timeoutMs,
    onFailure,
    batch: options.batch ?? true,
    fetch: options.fetch,
    logger: options.logger ?? console,
  };
}

function readUrl(text: string): string {
  const url = URL.canParse(text) ? new URL(text) : undefined;
  if (!url || !/^https?:$/.test(url.protocol) || url.username || url.password || url.search) {
    throw invalid("url", URL_RULE);
  }
  return url.origin + url.pathname.replace(/(\/v1)?\/*$/, "");
}

function givenOrSet(given: string | URL | undefined, variable: string): string {
  const { process } = globalThis as { process?: { env?: Record<string, string | undefined> } };
  return String(given ?? process?.env?.[variable] ?? "").trim();
}
