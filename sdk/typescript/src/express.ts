import type { NextFunction, Request, RequestHandler, Response } from "express";
import type { Tidegate } from "./client.js";
import type { Call, Decision } from "./requests/decision.js";
import { decide, EXPOSE, withExposed, type MiddlewareOptions } from "./requests/incoming.js";
import { headerReader, setHeaders, settleWithResponse } from "./requests/node-response.js";
import type { Refusal } from "./requests/refusals.js";

declare global {
  // eslint-disable-next-line @typescript-eslint/no-namespace -- Express is extended this way.
  namespace Express {
    interface Request {
      tidegate: Call;
    }
  }
}

export type Options = MiddlewareOptions<Request>;

/** Enforces the project's policy. The client's address follows Express's `trust proxy`. */
export function middleware(tidegate: Tidegate, options: Options = {}): RequestHandler {
  return (req, res, next) => {
    const { method, originalUrl, ip: clientIp } = req;
    // express-ws has accepted the WebSocket already, and has added a suffix to its path.
    const isAccepted = "wsHandled" in req;
    const target = isAccepted
      ? originalUrl.replace(/\/\.websocket(\?|$).*/, "") || "/"
      : originalUrl;
    // Until the route listens, its first messages would be lost.
    if (isAccepted) req.socket.pause();
    decide(tidegate, options, req, { method, target, clientIp, header: headerReader(req) })
      .then((decision) => {
        apply(decision, req, res, next);
      })
      .catch(next)
      .finally(() => isAccepted && req.socket.resume());
  };
}

function apply(decision: Decision, req: Request, res: Response, next: NextFunction): void {
  const { refusal, settlement } = decision;
  if (res.headersSent) {
    // Other middleware, such as a time-out, has answered meanwhile.
    void settlement?.end();
    return;
  }
  if (refusal) {
    res.end(prepareRefusal(refusal, req, res));
    return;
  }
  addHeaders(decision.headers, req, res);
  req.tidegate = decision;
  if (settlement) {
    settleWithResponse(req, res, settlement, () => {
      const { refused } = settlement;
      if (!refused || res.headersSent) return undefined;
      // Express answers an error that nobody handles with its status and a page of HTML.
      const isOwnStatus = res.statusCode === refused.status;
      const isPage = res.get("Content-Type")?.startsWith("text/html");
      if (res.statusCode === 500 || (isOwnStatus && isPage))
        return prepareRefusal(refused, req, res);
      if (isOwnStatus) addHeaders({ ...refused.headers, ...contentType(res) }, req, res);
      return undefined;
    });
  }
  next();
}

/** Sets the refusal's status and headers, and returns its body. */
function prepareRefusal({ status, headers, body }: Refusal, req: Request, res: Response): string {
  const text = JSON.stringify(body);
  res.statusCode = status;
  res.removeHeader("ETag");
  addHeaders({ ...headers, "Content-Length": `${Buffer.byteLength(text)}` }, req, res);
  return text;
}

function addHeaders(headers: Record<string, string>, req: Request, res: Response): void {
  setHeaders(res, withExposed(headers, req.headers.origin, res.getHeader(EXPOSE)?.toString()));
}

function contentType(res: Response): Record<string, string> {
  const type = res.get("Content-Type");
  return type ? { "Content-Type": type } : {};
}
