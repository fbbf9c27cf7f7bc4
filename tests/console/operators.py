"""An operator without a browser. It keeps the cookie and CSRF token, and reads pages as text."""

import html
import re
from html.parser import HTMLParser
from urllib.parse import urlsplit

import pytest

COOKIE = "tidegate_session"

on_both_engines = pytest.mark.parametrize(
    "engine", ["sqlite", pytest.param("postgres", marks=pytest.mark.slow)]
)


def text_of(answer):
    """What a page says, without its markup."""
    return " ".join(html.unescape(re.sub(r"<[^>]+>", " ", answer.body.decode())).split())


def link(answer, words):
    return html.unescape(re.search(rf'href="([^"]+)"[^>]*>{words}<', answer.body.decode())[1])


def field(answer, name):
    return html.unescape(re.search(rf'name="{name}"[^>]* value="([^"]*)"', answer.body.decode())[1])


class _Forms(HTMLParser):
    """Collects each form of a page as its attributes and the values that it would send."""

    def __init__(self, answer):
        super().__init__()
        self.forms, self._select, self._textarea = [], None, None
        self.feed(answer.body.decode())

    def handle_starttag(self, tag, attributes):
        given = dict(attributes)
        if tag == "form":
            self.forms.append((given, {}))
        elif tag == "input":
            self.forms[-1][1][given["name"]] = given.get("value", "")
        elif tag == "select":
            self._select = given["name"]
        elif tag == "textarea":
            self._textarea = given["name"]
        elif tag == "option" and ("selected" in given or self._select not in self.forms[-1][1]):
            self.forms[-1][1][self._select] = given["value"]

    def handle_data(self, data):
        if self._textarea:
            self.forms[-1][1][self._textarea], self._textarea = data.removeprefix("\n"), None


def actions_of(answer):
    """The last part of the address of each form that would change something."""
    posted = (form for form, _ in _Forms(answer).forms if form.get("method") == "post")
    return {urlsplit(form["action"]).path.rpartition("/")[2] for form in posted}


class Tab:
    """A form as a page showed it, which may be sent much later."""

    def __init__(self, operator, answer, name):
        self.operator, self.name = operator, name
        self.action, self.values = next(
            (form["action"], values)
            for form, values in _Forms(answer).forms
            if form.get("data-form") == name or urlsplit(form["action"]).path.endswith(f"/{name}")
            if form.get("method") == "post"
        )

    async def send(self, typed=None, to=None):
        return await self.operator.call("POST", to or self.action, data=self.values | (typed or {}))

    async def review(self, typed=None):
        """Returns the effects that the form states, and the form that confirms them."""
        answer = await self.send(typed)
        assert answer.status == 200, text_of(answer)
        effects = re.search(r"If you confirm:(.*?)</ul>", answer.body.decode(), re.S)[1]
        return text_of(answer._replace(body=effects.encode())), Tab(
            self.operator, answer, self.name
        )

    async def confirm(self, typed=None):
        return await (await self.review(typed))[1].send()


async def apply(node, policy):
    await node.ok("PUT", f"/v1/projects/{node.workspace.project_id}/policy", policy)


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
        home = (await operator.get("/console")).headers["Location"]
        operator.csrf = field(await operator.get(f"{home}/projects"), "csrf")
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

    async def tab(self, path, name):
        return Tab(self, await self.get(path), name)

    async def follow(self, answer):
        """What the page says that an accepted form leads to."""
        assert answer.status == 303, text_of(answer)
        return await self.read(answer.headers["Location"])

    async def post(self, path, fields=None):
        return await self.call("POST", path, data={"csrf": self.csrf} | (fields or {}))

    async def submit(self, path, fields=None):
        """Send a form that must be accepted. Returns where it leads."""
        answer = await self.post(path, fields)
        assert answer.status == 303, text_of(answer)
        return urlsplit(answer.headers["Location"]).path

    async def is_signed_in(self):
        return (await self.get()).status == 200
