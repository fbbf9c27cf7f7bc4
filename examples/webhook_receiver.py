"""A receiver that verifies signatures and drops repeats.

WEBHOOK_SECRET=whsec_… uvicorn examples.webhook_receiver:app --port 9000
"""

import os
import sqlite3
from contextlib import closing

from fastapi import FastAPI, Request, Response
from standardwebhooks import Webhook, WebhookVerificationError

app = FastAPI()
signer = Webhook(os.environ["WEBHOOK_SECRET"])
DATABASE = os.environ.get("WEBHOOK_DATABASE", "received.db")


@app.post("/hooks")
async def receive(request: Request) -> Response:
    try:
        event = signer.verify(await request.body(), dict(request.headers))
    except WebhookVerificationError:
        return Response(status_code=401)
    # The id and the work commit together, so a crash can neither lose an event nor repeat it.
    with closing(sqlite3.connect(DATABASE)) as database, database:
        database.execute("CREATE TABLE IF NOT EXISTS seen (id TEXT PRIMARY KEY)")
        if database.execute("INSERT OR IGNORE INTO seen VALUES (?)", [event["id"]]).rowcount:
            print("handled", event["type"], event["data"], flush=True)  # Your work goes here.
    return Response(status_code=204)
