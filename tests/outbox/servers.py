"""Tidegate and the relay as processes, and an endpoint that keeps what it is sent."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import urllib3

from tests.support.processes import Service
from tests.support.tidegate_server import TIDEGATE, Tidegate, environment


class Server(Tidegate):
    def __init__(self, folder):
        super().__init__(folder, outbound_allow="127.0.0.1/32")
        self.folder = folder

    def __enter__(self):
        self.start()
        self.admin_key = (self.folder / "data/secret-key").read_text().strip()
        self.project_id = self.call("GET", "/projects")["data"][0]["id"]
        self.runtime_key = self.call("POST", "/secret-keys", {"role": "runtime"})["key"]
        return self

    def is_ready(self):
        return super().is_ready() and "Tidegate is serving" in self.output()

    def call(self, method, path, body=None):
        with urllib3.PoolManager(headers={"Authorization": f"Bearer {self.admin_key}"}) as http:
            reply = http.request(method, f"{self.url}/v1{path}", json=body)
        assert reply.status < 300, reply.data
        return reply.json() if reply.data else None

    def new_tenant(self):
        return self.call("POST", "/tenants", {"project_id": self.project_id, "name": "Acme"})["id"]

    def ledger(self, tenant):
        """The ids of the tenant's published events, in the order in which the server took them."""
        events = self.call("GET", f"/events?project_id={self.project_id}&tenant_id={tenant}")
        return [event["id"] for event in events["data"]]


class RelayProcess(Service):
    def __init__(self, server, shop, log):
        settings = {"url": server.url, "secret_key": server.runtime_key}
        command = [TIDEGATE, "outbox", "relay", "--database-url", shop.url]
        super().__init__(command, None, log, env=environment(log.parent, **settings))

    def is_ready(self):
        return "Relaying events" in self.output()


class Endpoint(HTTPServer):
    """`answer` takes a request's JSON, and returns a status and a body."""

    def __init__(self, answer=lambda _: (200, b"")):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.answer = answer
        self.received = []
        self.bodies = []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01]).start()
        return self

    def __exit__(self, *exc_info):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.bodies.append(self.rfile.read(int(self.headers["Content-Length"])))
        request = json.loads(self.server.bodies[-1])
        self.server.received.append(request)
        status, body = self.server.answer(request)
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
