import type { FastifyPluginCallback, FastifyReply, FastifyRequest } from "fastify";
import type { Tidegate } from "./client.js";
import type { Call, Decision } from "./requests/decision.js";
import { decide, EXPOSE, withExposed, type MiddlewareOptions } from "./requests/incoming.js";
import { headerReader, setHeaders, settleWithResponse } from "./requests/node-response.js";
import type { Refusal } from "./requests/refusals.js";

declare module "fastify" {
  interface FastifyRequest {
    tidegate: Call;
  }
}

export type Options = MiddlewareOptions<FastifyRequest>;

/**
 * Returns a plugin that enforces the project's policy in the scope where it is registered.
 * The client's address follows Fastify's `trustProxy`.
 */
export function middleware(tidegate: Tidegate, options: Options = {}): FastifyPluginCallback {
  const plugin: FastifyPluginCallback = (app, _, registered) => {
    const thrown = new WeakMap<FastifyRequest, unknown>();
    app.decorateRequest("tidegate");

    // With a callback, a refusal stops the request even if the client has gone.
    app.addHook("onRequest", (request, reply, done) => {
      const { method, url: target, ip: clientIp, raw } = request;
      decide(tidegate, options, request, { method, target, clientIp, header: headerReader(raw) })
        .then((decision) => {
          if (apply(decision, request, reply)) done();
        })
        .catch(done);
    });

    app.addHook("onError", (request, _reply, error, done) => {
      thrown.set(request, error);
      done();
    });

    app.addHook("onSend", (request, reply, payload, done) => {
      const refused = (request.tidegate as Decision | undefined)?.settlement?.refused;
      const isUnhandled = reply.statusCode === refused?.status && thrown.get(request) === refused;
      const isHidden = refused && (isUnhandled || reply.statusCode === 500);
      done(null, isHidden ? prepareRefusal(refused, request, reply) : payload);
    });
    registered();
  };
  // Without this, the hooks would apply only to routes that the plugin itself adds.
  return Object.assign(plugin, {
    [Symbol.for("skip-override")]: true,
    [Symbol.for("fastify.display-name")]: "tidegate",
  });
}

/** Returns whether the request goes on. */
function apply(decision: Decision, request: FastifyRequest, reply: FastifyReply): boolean {
  const { refusal, settlement } = decision;
  request.tidegate = decision;
  if (reply.raw.headersSent) {
    // Something else, such as a time-out, has answered meanwhile.
    void settlement?.end();
    return false;
  }
  if (refusal) {
    void reply.send(prepareRefusal(refusal, request, reply));
    return false;
  }
  // They go on the raw response, so that a handler that writes to it directly sends them too.
  const headers = exposing(decision.headers, request, reply);
  setHeaders(reply.raw, headers);
  if (EXPOSE in headers) void reply.header(EXPOSE, headers[EXPOSE]);
  if (settlement) settleWithResponse(request.raw, reply.raw, settlement);
  return true;
}

/** Sets the refusal's status and headers, and returns its body. */
function prepareRefusal(refusal: Refusal, request: FastifyRequest, reply: FastifyReply): Buffer {
  void reply.code(refusal.status).headers(exposing(refusal.headers, request, reply));
  return Buffer.from(JSON.stringify(refusal.body));
}

function exposing(headers: Record<string, string>, request: FastifyRequest, reply: FastifyReply) {
  return withExposed(headers, request.headers.origin, reply.getHeader(EXPOSE)?.toString());
}
