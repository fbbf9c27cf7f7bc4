"""Calls the server on behalf of the client commands."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
import urllib3

from tidegate._cli.options import checked_id
from tidegate._cli.output import progress
from tidegate._core.credentials import SECRET_KEY_PREFIX, key_digest
from tidegate._core.errors import TidegateError, invalid
from tidegate._core.subjects import is_uuid

JSON_BODY = {"Content-Type": "application/json"}

_DEFAULT_URL = "http://127.0.0.1:8470"
_TIMEOUT = urllib3.Timeout(connect=5, read=60)


class Client:
    def __init__(self) -> None:
        self.url = (os.environ.get("TIDEGATE_URL", "").strip() or _DEFAULT_URL).rstrip("/")
        key = os.environ.get("TIDEGATE_SECRET_KEY", "").strip()
        if key_digest(key, SECRET_KEY_PREFIX) is None:
            raise invalid("TIDEGATE_SECRET_KEY", "must be set to a whole secret key, krsk_…")
        self._headers = {"Authorization": f"Bearer {key}"}
        # No retries: a change that may have arrived must not be made twice.
        self._http = urllib3.PoolManager(retries=False, timeout=_TIMEOUT)

    def send(
        self, method: str, path: str, headers: Mapping[str, str] | None = None, **options: Any
    ) -> urllib3.BaseHTTPResponse:
        """Returns the response to a request, whatever its status. It raises urllib3's errors."""
        headers = {**self._headers, **(headers or {})}
        return self._http.request(method, f"{self.url}/v1{path}", headers=headers, **options)

    def call(self, method: str, path: str, json: Any = None, **options: Any) -> Any:
        try:
            if json is not None:
                options |= {"body": msgspec.json.encode(json), "headers": JSON_BODY}
            reply = self.send(method, path, **options)
        except UnicodeEncodeError:
            raise invalid("arguments", "must be UTF-8 text") from None
        except urllib3.exceptions.HTTPError as error:
            raise invalid("TIDEGATE_URL", f"no answer from {self.url}: {error}") from None
        try:
            body = msgspec.json.decode(reply.data) if reply.status != 204 else None
            if reply.status >= 300:
                raise TidegateError(body["code"], body["message"], body["details"])  # type: ignore[index]
        except (msgspec.DecodeError, UnicodeDecodeError, KeyError, TypeError):
            raise invalid("TIDEGATE_URL", f"is not Tidegate (HTTP {reply.status})") from None
        return body

    def rows(
        self, path: str, query: Mapping[str, str], meta: dict[str, Any] | None = None
    ) -> Iterator[dict[str, Any]]:
        """Yields every row of a list, from all its pages. `meta` is filled in from the first."""
        page = self.call("GET", path, fields={**query, "totalCount": "true"})
        if meta is not None:
            meta.update(page["meta"])
        with progress(path.strip("/"), page["meta"]["totalCount"], len(page["data"])) as advance:
            while True:
                yield from page["data"]
                advance(len(page["data"]))
                if not page["meta"]["hasMore"]:
                    return
                page = self.call(
                    "GET", path, fields={**query, "cursor": page["meta"]["nextCursor"]}
                )

    def project(self, given: str | None) -> str:
        if given:
            return checked_id(given, "--project")
        projects = list(self.rows("/projects", {}))
        if len(projects) != 1:
            known = ", ".join(f"{each['id']} ({each['name']})" for each in projects[:20]) or "none"
            raise invalid("--project", f"is needed, or TIDEGATE_PROJECT_ID. Projects: {known}")
        return str(projects[0]["id"])

    def tenant(self, given: str, project: str | None) -> str:
        """Returns the id of the tenant that has this id, or else this external id."""
        if not given.strip():
            raise invalid("TENANT", "is empty; give a tenant's id or external id")
        is_id = is_uuid(given)
        scope = {} if is_id and not project else {"project_id": self.project(project)}
        found = list(self.rows("/tenants", scope | {"external_id": given}))
        if len(found) == 1 and not (is_id and self._has_tenant(given)):
            return str(found[0]["id"])
        if is_id:
            return given
        raise TidegateError("NOT_FOUND", f"No tenant has the id or external id {given!r}.")

    def owner(self, tenant: str | None, project: str | None) -> dict[str, str]:
        """Returns the field that names this tenant or, with none, the project."""
        if tenant is None:
            return {"project_id": self.project(project)}
        return {"tenant_id": self.tenant(tenant, project)}

    def _has_tenant(self, tenant_id: str) -> bool:
        try:
            self.call("GET", f"/tenants/{tenant_id}")
        except TidegateError as error:
            if error.code != "NOT_FOUND":
                raise
            return False
        return True
