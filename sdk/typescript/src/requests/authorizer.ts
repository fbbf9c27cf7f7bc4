// Asks the server about each request, and answers for it in an outage.

import { Batcher } from "../batcher.js";
import type { Connection } from "../connection.js";
import { errorFrom, TidegateError, type ErrorBody } from "../errors.js";
import { post, type Unreachable } from "../http.js";
import { DEFAULT_LEASE_MS, type Adjustment } from "../lease.js";
import { readAmounts, type Amounts } from "../units.js";
import { Decision, type Caller } from "./decision.js";
import { LocalChecks, type LocalCheck } from "./local-checks.js";
import { RecentPasses } from "./recent-passes.js";
import { UNAVAILABLE, WRONG_SETUP } from "./refusals.js";
import { Settlement, type WireAmendment, type WireSettling } from "./settlement.js";

export interface IncomingRequest {
  method: string;
  /** As the client wrote it, with no query. */
  path: string;
  clientIp: string | undefined;
  /** Empty if the request has none. */
  key: string;
  clientId: string | undefined;
  amounts: Amounts | undefined;
}

interface WireDecision extends WireSettling {
  metered: boolean;
  status: number | null;
  headers: Record<string, string>;
  body: ErrorBody | null;
  caller: WireCaller | null;
  local_checks?: LocalCheck[];
}

interface WireCaller extends Pick<Caller, "plan" | "permissions" | "metadata"> {
  tenant_id: string;
  key_id: string;
  external_id: string | null;
}

/** A cold request needs the server's database. It was not decided, and nothing was charged. */
type Reply = WireDecision | { cold: true } | { error: ErrorBody };

const PATH = "/v1/authorize/batch";
const COLD_TIMEOUT_MS = 5_000;

export class Authorizer {
  readonly #batcher: Batcher<unknown>;
  readonly #opening: string;
  readonly #passes = new RecentPasses();
  readonly #local = new LocalChecks();

  constructor(private readonly connection: Connection) {
    const { project, settings } = connection;
    const shared = { ...project, on_failure: settings.onFailure, lease_ms: DEFAULT_LEASE_MS };
    this.#opening = JSON.stringify(shared).slice(0, -1);
    const opening = `${this.#opening},"calls":`;
    this.#batcher = new Batcher(connection, { path: PATH, opening, replies: "replies" });
  }

  /** It rejects only for the application's own mistakes, such as an undeclared unit. */
  async authorize(request: IncomingRequest): Promise<Decision> {
    const { method, path, key, clientId } = request;
    const name = `${method} ${path} ${clientId ?? ""}`;
    const item = JSON.stringify({
      kind: "authorize",
      method,
      path,
      client_ip: request.clientIp ?? null,
      key,
      client_id: clientId,
      amounts: request.amounts && readAmounts(request.amounts),
    });
    if (!request.clientIp) {
      this.connection.warnOnce(
        "A request has no client address. All such share one address limit.",
      );
    }
    const askedAt = performance.now();
    let reply: Reply | undefined;
    try {
      reply = (await this.#batcher.send(item)) as Reply | undefined;
      if (reply && "cold" in reply) reply = await this.#askAlone(item, key, name);
    } catch (error) {
      if (error instanceof TidegateError && error.code === "VALIDATION_FAILED") throw error;
      return Decision.refused(WRONG_SETUP);
    }
    if (!reply || "cold" in reply) return this.#repeatPass(request, name);
    if ("error" in reply) throw errorFrom(reply.error);
    return this.#decision(reply, key, name, askedAt);
  }

  /** A slow database so delays only the requests that need it, and is not taken for an outage. */
  async #askAlone(item: string, key: string, name: string): Promise<Reply | undefined> {
    const { connection } = this;
    const patienceMs = this.#passes.find(key, name) ? 0 : COLD_TIMEOUT_MS;
    const timeoutMs = Math.max(connection.settings.timeoutMs, patienceMs);
    const body = `${this.#opening},"wait":true,"calls":[${item}]}`;
    try {
      const { replies } = await post(connection.settings, PATH, body, timeoutMs);
      return (replies as Reply[] | undefined)?.[0];
    } catch (error) {
      if (error instanceof TidegateError) throw connection.noteRefusal(error);
      connection.loseMetering((error as Unreachable).message);
      return undefined;
    }
  }

  #decision(reply: WireDecision, key: string, name: string, askedAt: number): Decision {
    const { connection } = this;
    const { status, headers, body, metered } = reply;
    // With no limit to describe, the request may not have touched the counter store.
    if (!metered || "RateLimit" in headers) connection.noteMetered(metered);
    if (!metered) connection.noteUncounted();
    if (status && body) {
      if (key && (status === 401 || body.code === "TENANT_DISABLED")) this.#passes.forgetKey(key);
      if (status === 401 || status === 403) this.#passes.forgetRefused(key, name);
      return Decision.refused({ status, headers, body });
    }
    const caller = reply.caller && callerFrom(reply.caller);
    const isOpen = connection.settings.onFailure !== "closed" && reply.outage_ms > 0;
    const until = askedAt + reply.outage_ms;
    if (isOpen) this.#passes.keep(key, name, { caller, until, checks: reply.local_checks });
    else this.#passes.forgetRefused(key, name);
    const { reservation } = reply;
    const adjust = ({ kind: step, ...fields }: Adjustment) =>
      this.#adjust({ kind: "change", step, ...fields, reservation });
    const settlement = reservation ? new Settlement(connection, adjust, reply, isOpen) : undefined;
    return new Decision(caller, metered, headers, metered ? (reply.units ?? []) : null, settlement);
  }

  async #adjust(fields: object): Promise<WireAmendment | undefined> {
    const reply = await this.#batcher.send(JSON.stringify(fields));
    const adjusted = reply as WireAmendment | { error: ErrorBody } | undefined;
    if (adjusted && "error" in adjusted) throw errorFrom(adjusted.error);
    return adjusted;
  }

  #repeatPass(request: IncomingRequest, name: string): Decision {
    this.connection.noteUncounted();
    const pass = this.#passes.find(request.key, name);
    return pass ? this.#local.decide(pass, request) : Decision.refused(UNAVAILABLE);
  }
}

function callerFrom(wire: WireCaller): Caller {
  return {
    tenantId: wire.tenant_id,
    keyId: wire.key_id,
    externalId: wire.external_id,
    plan: wire.plan,
    permissions: wire.permissions,
    metadata: wire.metadata,
  };
}
