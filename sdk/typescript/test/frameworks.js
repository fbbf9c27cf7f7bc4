// One application in each framework. Its only route runs the test's `handle(call)`, which
// returns a status, or an async generator whose chunks are streamed.

import http from "node:http";
import { pipeline, Readable } from "node:stream";
import { createAdaptorServer } from "@hono/node-server";
import express5 from "express";
import express4 from "express4";
import Fastify from "fastify";
import { Hono } from "hono";
import { middleware as forExpress } from "tidegate/express";
import { middleware as forFastify } from "tidegate/fastify";
import { middleware as forHono } from "tidegate/hono";

const inExpress =
  (express) =>
  (tidegate, handle, { trustsProxy, ...options }) => {
    const app = express().set("env", "test").set("trust proxy", Boolean(trustsProxy));
    app.use(forExpress(tidegate, options), async (req, res, next) => {
      try {
        const result = await handle(req.tidegate);
        if (typeof result === "number") res.status(result).json({ caller: req.tidegate.caller });
        else pipeline(result, res, () => {});
      } catch (error) {
        next(error);
      }
    });
    return http.createServer(app);
  };

export const frameworks = {
  "Express 5": inExpress(express5),
  "Express 4": inExpress(express4),

  async Fastify(tidegate, handle, { trustsProxy, ...options }) {
    const app = Fastify({ trustProxy: Boolean(trustsProxy) });
    await app.register(forFastify(tidegate, options));
    app.all("/*", async (request, reply) => {
      const result = await handle(request.tidegate);
      if (typeof result !== "number") return Readable.from(result);
      reply.code(result).send({ caller: request.tidegate.caller });
    });
    await app.ready();
    return app.server;
  },

  Hono(tidegate, handle, { trustsProxy, ...options }) {
    const clientIp = trustsProxy ? (c) => c.req.header("x-forwarded-for") : undefined;
    const app = new Hono().use(forHono(tidegate, { ...options, clientIp }));
    app.onError((error, c) => error.getResponse?.() ?? c.text("Failed", 500));
    app.all("*", async (c) => {
      const result = await handle(c.var.tidegate);
      if (typeof result === "number") return c.json({ caller: c.var.tidegate.caller }, result);
      return c.body(ReadableStream.from(result).pipeThrough(new TextEncoderStream()));
    });
    return createAdaptorServer({ fetch: app.fetch, overrideGlobalObjects: false });
  },
};
