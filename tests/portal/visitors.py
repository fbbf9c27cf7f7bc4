"""A vendor's customer without a browser. It fills in the forms that its pages really have."""

import re
from html.parser import HTMLParser
from urllib.parse import urlsplit

from tests.console.operators import text_of

COOKIE = "tidegate_portal"
EVERYTHING = ["usage", "keys", "webhooks", "runs"]


async def new_link(node, tenant, key=None, **fields):
    """The path and query of a new link."""
    options = {"key": key} if key else {}
    made = await node.ok("POST", f"/v1/tenants/{tenant['id']}/portal-links", fields, **options)
    return "{0.path}?{0.query}".format(urlsplit(made["url"]))


def anonymous(node, method, path, **options):
    return node.call(method, path, key=None, allow_redirects=False, **options)


class _Forms(HTMLParser):
    """Collects the values that each form would send untouched, by its action."""

    def __init__(self, page):
        super().__init__()
        self.by_action, self._fields, self._select = {}, {}, None
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        given = dict(attributes)
        if tag == "form":
            self._fields = self.by_action[urlsplit(given["action"]).path] = {}
        elif tag == "input":
            self._fields[given["name"]] = given.get("value", "")
        elif tag == "select":
            self._select = given["name"]
        elif tag == "option" and (self._select not in self._fields or "selected" in given):
            self._fields[self._select] = given["value"]


def forms_of(answer):
    return _Forms(answer.body.decode()).by_action


def secret_of(answer):
    return re.search(r'<code id="secret">([^<]+)', answer.body.decode())[1]


class Visitor:
    def __init__(self, node, token):
        self.node, self.token = node, token

    @classmethod
    async def of(cls, node, tenant, can=EVERYTHING, **fields):
        answer = await anonymous(node, "POST", await new_link(node, tenant, can=can, **fields))
        return cls(node, re.match(f"{COOKIE}=([^;]+)", answer.headers["Set-Cookie"])[1])

    def call(self, method, path, headers=None, **options):
        path = path if path.startswith("/portal") else f"/portal{path}"
        headers = {"Cookie": f"{COOKIE}={self.token}"} | (headers or {})
        return anonymous(self.node, method, path, headers=headers, **options)

    def get(self, path):
        return self.call("GET", path)

    async def read(self, path):
        answer = await self.get(path)
        assert answer.status == 200, text_of(answer)
        return text_of(answer)

    async def form(self, page, action=""):
        """Opens a page, and returns a function that sends one of its forms, with any changes."""
        path = f"/portal{page}{action}"
        fields = forms_of(await self.get(page))[path]
        return lambda **typed: self.call("POST", path, data=fields | typed)

    async def submit(self, page, action="", **typed):
        return await (await self.form(page, action))(**typed)

    async def post(self, path, **fields):
        """Sends a form that no page offers, with the session's token."""
        home = await self.get((await self.get("")).headers["Location"])
        return await self.call("POST", path, data=forms_of(home)["/portal/sign-out"] | fields)
