"""Run with: uvicorn llm_api:app --app-dir examples --no-proxy-headers"""

import asyncio
import os

from fastapi import FastAPI, HTTPException, Request
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, Field

from tidegate import AsyncGate, Caller, Policy
from tidegate.fastapi import install

POLICY = {
    "units": ["tokens"],
    "default": {"refund_on": ["5xx"]},
    "plans": {
        "free": {"limits": ["20/minute", "1,000 tokens/minute", "1 concurrent"]},
        "pro": {"limits": ["600/minute", "200,000 tokens/minute", "8 concurrent"]},
    },
}
CALLERS = {
    "free-key": Caller(key="key-1", tenant="ada", plan="free"),
    "pro-key": Caller(key="key-2", tenant="acme", plan="pro"),
}

app = FastAPI()
install(
    app,
    gate=AsyncGate(os.environ.get("COUNTERS_URL", "memory://")),
    policy=Policy.from_dict(POLICY),
    identify=lambda request: CALLERS.get(request.headers.get("X-API-Key")),
)


class Prompt(BaseModel):
    text: str = Field(pattern=r"\S")
    max_tokens: int = Field(256, ge=1, le=100_000)


async def generate(prompt: Prompt):
    """Stands in for a model. It says the prompt back, one word for each token."""
    for word in prompt.text.split()[: prompt.max_tokens]:
        await asyncio.sleep(0.05)
        yield f"{word} "


@app.post("/chat")
async def chat(prompt: Prompt, request: Request):
    call = request.state.tidegate
    if call.caller is None:
        raise HTTPException(401, "Send your key in X-API-Key.")
    used = len(prompt.text.split())
    await call.reserve({"tokens": used + prompt.max_tokens})  # Or the caller gets a 429 here.

    async def stream():
        nonlocal used
        async for token in generate(prompt):
            used += 1
            call.settle({"tokens": used})  # The last value is sent when the response ends.
            yield token

    return StreamingResponse(stream(), media_type="text/plain")
