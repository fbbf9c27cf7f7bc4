"""Run with: uvicorn fastapi_app:app --app-dir examples --no-proxy-headers"""

from accounts import COUNTERS_URL, POLICY, identify
from fastapi import FastAPI, Request

from tidegate import AsyncGate
from tidegate.fastapi import install, install_error_handlers, throttle

app = FastAPI()
install(app, gate=AsyncGate(COUNTERS_URL), policy=POLICY, identify=identify)
install_error_handlers(app)


@app.post("/login")
@throttle("5/minute")
async def login():
    return {"ok": True}


@app.post("/exports/{id}")
async def export(id: int, request: Request):
    caller = request.state.tidegate.caller
    return {"export": id, "tenant": caller and caller.tenant}


@app.get("/status")
async def status():
    return {"ok": True}
