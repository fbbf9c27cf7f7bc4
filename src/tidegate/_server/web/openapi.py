"""Serves the OpenAPI document, and a page for it that needs no internet access."""

from functools import cache
from typing import Any

import msgspec
from fastapi import FastAPI, Response
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import HTMLResponse, RedirectResponse
from pydantic import BaseModel
from starlette.staticfiles import StaticFiles

from tidegate._server.time_sharing import off_loop

_ASSETS = "/docs/assets"


def documented_body(model: type[BaseModel]) -> dict[str, Any]:
    """Returns `openapi_extra` for a route that parses its body itself."""
    schema = model.model_json_schema(ref_template="#/components/schemas/{model}")
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


def install_docs(app: FastAPI) -> None:
    generate = app.openapi

    def openapi() -> dict[str, Any]:
        return app.openapi_schema or _complete(generate())

    app.openapi = openapi  # type: ignore[method-assign]
    app.mount(_ASSETS, StaticFiles(packages=[("fastapi_swagger", "resources")]))

    @cache
    def encoded() -> bytes:
        return msgspec.json.encode(openapi())

    @app.api_route("/openapi.json", methods=["GET", "HEAD"], include_in_schema=False)
    async def document() -> Response:
        # FastAPI's own route would build it on the event loop, and encode it for each request.
        return Response(await off_loop(encoded), media_type="application/json")

    @app.get("/docs", include_in_schema=False)
    async def docs() -> HTMLResponse:
        return get_swagger_ui_html(
            openapi_url="/openapi.json",
            title="Tidegate API",
            swagger_js_url=f"{_ASSETS}/swagger-ui-bundle.js",
            swagger_css_url=f"{_ASSETS}/swagger-ui.css",
            swagger_favicon_url=f"{_ASSETS}/favicon-32x32.png",
            swagger_ui_parameters={"validatorUrl": None},
        )

    @app.get("/", include_in_schema=False)
    async def home() -> RedirectResponse:
        return RedirectResponse("/docs")


def _complete(document: dict[str, Any]) -> dict[str, Any]:
    components = document["components"]
    components["securitySchemes"] = {"secretKey": {"type": "http", "scheme": "bearer"}}
    for path, operations in document["paths"].items():
        for operation in operations.values():
            if path.startswith("/v1/"):
                operation.setdefault("security", [{"secretKey": []}])
            for content in operation.get("requestBody", {}).get("content", {}).values():
                components["schemas"].update(content.get("schema", {}).pop("$defs", {}))
    return document
