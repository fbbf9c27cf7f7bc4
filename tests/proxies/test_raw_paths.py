import pytest

from tidegate import Policy
from tidegate._core.policy.raw_paths import RawPathMatcher, raw_path

LIMITED = ["/login", "/items/{id}", "/Reports/{name}/PDF", "/café", "/twin", "/TWIN"]
EXEMPT = ["/status", "/static/{rest:path}", "/robots.txt", "/Hälsa"]
POLICY = Policy.from_dict(
    {
        "routes": {f"GET {each}": {"ip": "1/s"} for each in LIMITED}
        | {f"GET {each}": {"exempt": True} for each in EXEMPT}
    }
)
MATCHER = RawPathMatcher(POLICY.routes)
SPELLINGS = {
    "/login": "/LOGIN /Login/ //login /%6cogin /%4Cogin /a/../login /a/%2e%2e/login /login;v=1 "
    "/login%3Bv /login.json /login#a /login?a=/status \\login /%256cogin /static/..;/login "
    "/static/..%2flogin /static/..\\login http://api.example/login /login%0a",
    "/items/{id}": "/items/a%2Fb /ITEMS/a%2fb /it%65ms/a%2Fb /items%2F1 /items/;a /items/%ff "
    "/items/a%5Cb /items/..",
    "/Reports/{name}/PDF": "/reports/a/pdf /Reports/a/PDF",
    "/café": "/caf%C3%A9 /CAF%C3%89 /café",
    "/twin": "/twin /TWIN /Twin",
    "/TWIN": "/twin /TWIN /Twin",
}


def match(target):
    return MATCHER.match("GET", raw_path(target))


@pytest.mark.parametrize("template", SPELLINGS)
def test_no_spelling_escapes_a_limit(template):
    (limit,) = next(route.ip for route in POLICY.routes if route.template == template)
    escaped = [t for t in SPELLINGS[template].split() if not (match(t) and limit in match(t).ip)]
    assert escaped == []


def test_an_exemption_needs_every_reading_to_agree():
    for target in ("/status?a=1", "/static/App%20One.js", "/robots.txt", "/H%C3%A4lsa"):
        assert match(target).exempt, target
    for target in ("/STATUS", "/st%61tus", "/status;a", "/status.json", "/static/%2e%2e/admin"):
        assert not match(target).exempt, target


def test_other_paths_have_no_route():
    assert [match(target) for target in ("/", "/logins", "/items", "/a/b.c", "*")] == [None] * 5
