"""An API with monthly plans and prepaid packs. Run it with uvicorn, as `monthly_plan:app`."""

import os

import stripe
import urllib3
from fastapi import FastAPI, HTTPException, Request
from fastapi.concurrency import run_in_threadpool

from tidegate import AsyncGate
from tidegate.fastapi import install

PACKS = {"small": 500, "large": 10_000}

app = FastAPI()
install(app, gate=AsyncGate(os.environ["TIDEGATE_URL"], timeout=2), api_keys=True)


@app.post("/reports")
async def make_report():
    return {"report": "ready"}


@app.post("/stripe", status_code=204)
async def take_payment(request: Request):
    signature, secret = request.headers.get("Stripe-Signature"), os.environ["STRIPE_WEBHOOK_SECRET"]
    try:
        event = stripe.Webhook.construct_event(await request.body(), signature, secret)
    except (ValueError, stripe.SignatureVerificationError):
        raise HTTPException(400, "This is not a signed event.") from None
    if event.type in ("checkout.session.completed", "checkout.session.async_payment_succeeded"):
        session = event.data.object
        if session.payment_status == "paid" and "pack" in session.metadata:
            amount = PACKS[session.metadata["pack"]]
            await run_in_threadpool(grant_credits, session.customer, session.id, amount)


def grant_credits(customer: str, payment_id: str, amount: int):
    query = {"project_id": os.environ["TIDEGATE_PROJECT_ID"], "external_id": customer}
    (tenant,) = call_tidegate("GET", "/tenants", fields=query)["data"]
    grant = {"id": payment_id, "amount": amount}  # The same id is granted only once.
    call_tidegate("POST", f"/tenants/{tenant['id']}/credits", json=grant)


def call_tidegate(method: str, path: str, **options):
    url = f"{os.environ['TIDEGATE_URL']}/v1{path}"
    headers = {"Authorization": f"Bearer {os.environ['TIDEGATE_SECRET_KEY']}"}
    reply = urllib3.request(method, url, headers=headers, timeout=10, **options)
    if reply.status >= 300:  # Stripe gets a 500, and so sends the event again.
        raise RuntimeError(f"Tidegate answered {reply.status}: {reply.data.decode()}")
    return reply.json()
