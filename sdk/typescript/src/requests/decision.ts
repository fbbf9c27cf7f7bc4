import { invalid } from "../errors.js";
import { readAmounts, type Amounts } from "../units.js";
import type { Refusal } from "./refusals.js";
import type { Settlement } from "./settlement.js";

/** Whom a request's API key belongs to. */
export interface Caller {
  tenantId: string;
  keyId: string;
  externalId: string | null;
  plan: string | null;
  /** Null for an unrestricted key. */
  permissions: string[] | null;
  metadata: Record<string, unknown>;
}

/** What a handler knows about its request, and how it says what the request used. */
export interface Call {
  /** Null for a request with no key on a public route, on an exempt route, and for a preflight. */
  readonly caller: Caller | null;
  /** False if the request passed without being counted. */
  readonly metered: boolean;
  /**
   * Replaces or adds the request's estimates. If they don't fit it throws `ReserveRefused`: the
   * caller then gets the 429, and the request costs nothing.
   */
  reserve(amounts: Amounts): Promise<void>;
  /** Says what the request really used. It does no I/O, and is sent when the response ends. */
  settle(amounts: Amounts): void;
}

export class Decision implements Call {
  refusal: Refusal | undefined;

  constructor(
    readonly caller: Caller | null = null,
    readonly metered = true,
    readonly headers: Record<string, string> = {},
    /** The units that the policy declares, or null if they are not known. */
    private readonly units: string[] | null = null,
    /** Undefined if nothing can change after the decision. */
    readonly settlement?: Settlement,
  ) {}

  static refused(refusal: Refusal): Decision {
    return Object.assign(new Decision(null, true, refusal.headers), { refusal });
  }

  async reserve(amounts: Amounts): Promise<void> {
    const estimates = this.#declared(amounts);
    await this.settlement?.reserve(estimates);
  }

  settle(amounts: Amounts): void {
    const used = this.#declared(amounts);
    this.settlement?.settle(used);
  }

  #declared(given: Amounts): Amounts {
    const amounts = readAmounts(given);
    for (const unit of Object.keys(amounts)) {
      if (this.units && !this.units.includes(unit)) {
        const declared = this.units.join(", ") || "none";
        throw invalid(`amounts.${unit}`, `is not among the policy's units, which are: ${declared}`);
      }
    }
    return amounts;
  }
}
