"""Run with: flask --app examples/failed_logins run"""

import hmac
import os

from flask import Flask, request

from tidegate import Gate
from tidegate.flask import Tidegate, throttle

app = Flask(__name__)
Tidegate(app, gate=Gate(os.environ.get("COUNTERS_URL", "memory://"), on_failure="closed"))


def is_right(password: str) -> bool:
    """Stands in for your own check of a password's hash."""
    return hmac.compare_digest(password.encode(), b"correct horse")


@app.post("/login")
@throttle("5/hour", refund_on=["2xx"])
def login():
    if is_right(request.form.get("password", "")):
        return {"signed_in": True}
    return {"signed_in": False}, 401
