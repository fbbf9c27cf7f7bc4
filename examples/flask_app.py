"""Run with: gunicorn flask_app:app --chdir examples"""

from accounts import COUNTERS_URL, POLICY, identify
from flask import Flask, request

from tidegate import Gate
from tidegate.flask import Tidegate, install_error_handlers, throttle

app = Flask(__name__)
Tidegate(app, gate=Gate(COUNTERS_URL), policy=POLICY, identify=identify)
install_error_handlers(app)


@app.post("/login")
@throttle("5/minute")
def login():
    return {"ok": True}


@app.post("/exports/<int:id>")
def export(id):
    caller = request.environ["tidegate"].caller
    return {"export": id, "tenant": caller and caller.tenant}


@app.get("/status")
def status():
    return {"ok": True}
