"""A workflow's target that verifies signatures, and does each run's work once.

WORKFLOW_SECRET=whsec_… uvicorn examples.workflow_target:app --port 9000
"""

import os

from fastapi import FastAPI, HTTPException, Request
from standardwebhooks import Webhook, WebhookVerificationError

app = FastAPI()
signer = Webhook(os.environ["WORKFLOW_SECRET"])
# A real target keeps these in its database, in the transaction that does the work.
results: dict[str, dict[str, object]] = {}


@app.post("/run")
async def run(request: Request) -> dict[str, object]:
    body = await request.body()
    try:
        # The body is whatever the sender posted, so it need not be JSON.
        signer.verify(body, dict(request.headers), json_parse=False)
    except WebhookVerificationError:
        raise HTTPException(401) from None
    run_id = request.headers["webhook-id"]
    if run_id not in results:  # A run may arrive twice, under the same id.
        results[run_id] = {"words": len(body.split())}  # Your work goes here.
    return results[run_id]
