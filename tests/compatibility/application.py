"""An application that calls itself, on release 0.1 or on this one, until its input ends.

It takes the server's URL, the gate's options and an API key, as JSON. It prints a line of JSON for
each round: the status of a request through the middleware, and whether a spent limit let it pass.
"""

import json
import select
import sys

from werkzeug.test import Client

from tidegate import Gate, wsgi


def answer(environ, start_response):
    start_response("200 OK", [])
    return []


if __name__ == "__main__":
    url, options, key = map(json.loads, sys.argv[1:])
    with Gate(url, on_failure="closed", **options) as gate:
        client = Client(wsgi.RateLimitMiddleware(answer, gate=gate, api_keys=True))
        while not select.select([sys.stdin], [], [], 0.05)[0]:
            status = client.get("/", headers={"X-API-Key": key}).status_code
            verdict = gate.check("3/day", key="spent")
            print(json.dumps([status, verdict.metered, verdict.allowed]), flush=True)
