import assert from "node:assert/strict";
import { once } from "node:events";
import http from "node:http";
import { describe, test } from "node:test";
import { setTimeout as delay } from "node:timers/promises";
import fastifyWebSocket from "@fastify/websocket";
import { createAdaptorServer, upgradeWebSocket } from "@hono/node-server";
import express from "express";
import expressWs from "express-ws";
import Fastify from "fastify";
import { Hono } from "hono";
import { middleware as forExpress } from "tidegate/express";
import { middleware as forFastify } from "tidegate/fastify";
import { middleware as forHono } from "tidegate/hono";
import { WebSocket, WebSocketServer } from "ws";
import { eventually, listen, newProject } from "./support.js";

const project = await newProject({
  units: ["tokens"],
  default: { limits: ["1,000 tokens/hour", "1 concurrent"], ip: "100,000/hour" },
  routes: { "GET /live": { requires: ["live"], amounts: { tokens: 100 } } },
});

/** Answers each message, and says what was used. */
function echo(socket, call) {
  socket.on("message", () => (call.settle({ tokens: 7 }), socket.send("echo")));
}

const servers = {
  "Express with ws"(tidegate) {
    const [app, sockets] = [express(), new WebSocketServer({ noServer: true })];
    app.use(forExpress(tidegate));
    app.get("/live", (req) => {
      sockets.handleUpgrade(req, req.socket, Buffer.alloc(0), (ws) => echo(ws, req.tidegate));
    });
    return http.createServer(app).on("upgrade", (req, socket) => {
      const res = new http.ServerResponse(req).on("finish", () => socket.destroySoon());
      res.assignSocket(socket.on("error", () => socket.destroy()));
      app(req, res);
    });
  },

  "Express with express-ws"(tidegate) {
    const app = express();
    const server = http.createServer(app);
    expressWs(app, server);
    app.use(forExpress(tidegate)).ws("/live", (ws, req) => echo(ws, req.tidegate));
    return server;
  },

  async Fastify(tidegate) {
    const app = Fastify();
    await app.register(fastifyWebSocket).register(forFastify(tidegate));
    app.get("/live", { websocket: true }, (ws, request) => echo(ws, request.tidegate));
    await app.ready();
    return app.server;
  },

  Hono(tidegate) {
    const events = (c) => ({ onOpen: (_, ws) => echo(ws.raw, c.var.tidegate) });
    const app = new Hono().use(forHono(tidegate)).get("/live", upgradeWebSocket(events));
    const websocket = { server: new WebSocketServer({ noServer: true }) };
    return createAdaptorServer({ fetch: app.fetch, websocket, overrideGlobalObjects: false });
  },
};

/** Returns the socket once its first message is answered, or null if it is turned away. */
function connect(t, url, key) {
  const socket = new WebSocket(`${url}/live?a=1`, { headers: { "x-api-key": key.key } });
  t.after(() => socket.terminate());
  return new Promise((resolve) => {
    socket.on("open", () => socket.send("hello")).on("message", () => resolve(socket));
    socket.on("error", () => {}).on("close", () => resolve(null));
  });
}

describe("a WebSocket", { concurrency: true }, () => {
  for (const [name, makeServer] of Object.entries(servers)) {
    test(
      `needs its route's permission, and holds a slot, in ${name}`,
      { timeout: 60_000 },
      async (t) => {
        const url = await listen(t, await makeServer(project.client()));
        const [key, lacking] = [
          await project.newKey(),
          await project.newKey({}, { permissions: [] }),
        ];
        assert.ok(!(await connect(t, url, lacking)));
        const first = await connect(t, url, key);
        assert.ok(!(await connect(t, url, key)));
        first.close();
        await once(first, "close");
        const left = async () => (await project.remaining(key, { tokens: 0 }))["key-tokens.1h"];
        await eventually(async () => (await delay(100), left()), 993);
        assert.ok(await connect(t, url, key));
      },
    );
  }
});
