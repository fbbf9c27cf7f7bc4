"""An API whose keys, plans and limits all live on a Tidegate server, in FastAPI and in Flask.

export TIDEGATE_URL=http://127.0.0.1:8470 TIDEGATE_SECRET_KEY=krsk_… TIDEGATE_PROJECT_ID=…
uvicorn server_keys:asgi_app    # or: gunicorn server_keys:wsgi_app --preload --workers 3
"""

import os

import fastapi
import flask

from tidegate import Gate
from tidegate.fastapi import install
from tidegate.flask import Tidegate

gate = Gate(os.environ["TIDEGATE_URL"], timeout=2)

asgi_app = fastapi.FastAPI()
install(asgi_app, gate=gate, api_keys=True)


@asgi_app.get("/me")
async def asgi_me(request: fastapi.Request):
    return {"tenant": request.state.tidegate.caller.tenant}


wsgi_app = flask.Flask(__name__)
Tidegate(wsgi_app, gate=gate, api_keys=True)


@wsgi_app.get("/me")
def wsgi_me():
    return {"tenant": flask.request.environ["tidegate"].caller.tenant}
