"""An operator without a browser. It keeps the cookie and CSRF token, and reads pages as text."""

import html
import re
from urllib.parse import urlsplit

COOKIE = "tidegate_session"


def text_of(answer):
    """What a page says, without its markup."""
    return " ".join(html.unescape(re.sub(r"<[^>]+>", " ", answer.body.decode())).split())


def link(answer, words):
    return html.unescape(re.search(rf'href="([^"]+)"[^>]*>{words}<', answer.body.decode())[1])


def field(answer, name):
    return html.unescape(re.search(rf'name="{name}"[^>]* value="([^"]*)"', answer.body.decode())[1])


async def sign_in(node, key, headers=None, **fields):
    form = {"key": key} | fields
    return await node.call(
        "POST", "/console/sign-in", key=None, data=form, headers=headers, allow_redirects=False
    )


class Operator:
    def __init__(self, node, token):
        self.node, self.token = node, token
        self.home = f"/console/{node.workspace.project_id}/live"

    @classmethod
    async def signed_in(cls, node, key=None):
        answer = await sign_in(node, key or node.workspace.secret_key)
        operator = cls(node, re.match(f"{COOKIE}=([^;]+)", answer.headers["Set-Cookie"])[1])
        operator.csrf = field(await operator.get("/console/projects"), "csrf")
        return operator

    async def call(self, method, path, headers=None, **options):
        """A path that is not the console's own is inside the first project's live env."""
        path = path if path.startswith("/console") else self.home + path
        headers = {"Cookie": f"{COOKIE}={self.token}"} | (headers or {})
        return await self.node.call(
            method, path, key=None, headers=headers, allow_redirects=False, **options
        )

    async def get(self, path=""):
        return await self.call("GET", path)

    async def read(self, path=""):
        answer = await self.get(path)
        assert answer.status == 200, text_of(answer)
        return text_of(answer)

    async def post(self, path, fields=None):
        return await self.call("POST", path, data={"csrf": self.csrf} | (fields or {}))

    async def submit(self, path, fields=None):
        """Send a form that must be accepted. Returns where it leads."""
        answer = await self.post(path, fields)
        assert answer.status == 303, text_of(answer)
        return urlsplit(answer.headers["Location"]).path

    async def is_signed_in(self):
        return (await self.get()).status == 200
