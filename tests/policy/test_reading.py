import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.middleware.clients import call_wsgi, wsgi_echo
from tidegate import Gate, Policy, TidegateError, wsgi
from tidegate._core.policy import BUILT_IN_POLICY, MAX_POLICY_BYTES, parse_policy

CLEAN = """\
[default]
limits = ["1000/hour", { limit = 20, window_ms = 1000, algorithm = "fixed" }]
caps = { api_keys = 10 }

[plans.starter]
limits = "500/hour"
workflows = { sync = "1500/minute" }

[routes."POST /exports/{id}"]
cost = 25
limits = "3/minute"
on_failure = "closed"

[routes."GET /status"]
exempt = true
"""


def mistakes(read, data):
    with pytest.raises(TidegateError) as caught:
        read(data)
    assert caught.value.code == "VALIDATION_FAILED"
    return {place: texts[0] for place, texts in caught.value.details["fieldErrors"].items()}


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "  \r\n"),
        CLEAN.replace("starter", '" Starter "').replace("limits", "Limits").replace("pl", "PL"),
        CLEAN.replace("POST /", " post   /").replace('"closed"', '" Closed"'),
        CLEAN.replace("1000/hour", "1,000 per Hour").replace("3/minute", "3/60s"),
        CLEAN.replace("{id}", "<id>").replace("api_keys", "API-keys").replace("25", "25.0"),
        CLEAN.replace("{id}", ":id"),
    ],
)
def test_a_file_as_people_save_it_gives_the_same_policy(saved, tmp_path):
    (tmp_path / "policy").write_bytes(saved.encode())
    assert Policy.load(tmp_path / "policy") == parse_policy(CLEAN.encode())


@pytest.mark.parametrize("policy", [BUILT_IN_POLICY, parse_policy(CLEAN.encode())])
def test_the_document_reads_back_as_the_same_policy(policy):
    assert parse_policy(json.dumps(policy.document(), sort_keys=True).encode()) == policy


@pytest.mark.parametrize(
    ("data", "place", "text"),
    [
        ({"plan": {}}, "plan", "did you mean 'plans'"),
        ({"limits": "1/s"}, "limits", "under [default]"),
        ({"default": {"limts": "1/s"}}, "default.limts", "did you mean 'limits'"),
        ({"default": {"limits": ["1/s", "2/minuet"]}}, "default.limits.1", "'minute'"),
        ({"default": {"limits": []}}, "default.limits", "1 to 8"),
        ({"default": {"limits": "1/m; 2/60s"}}, "default.limits", "repeated"),
        ({"default": {"limits": "1/s;2/m;3/h;4/d;5/w"}}, "default.limits", "twins"),
        ({"default": {"limits": [{"limit": 1}]}}, "default.limits.0.window_ms", "integer"),
        ({"default": {"tenant_multiplier": True}}, "default.tenant_multiplier", "integer"),
        ({"default": {"caps": {"apikeys": 1}}}, "default.caps.apikeys", "'api_keys'"),
        ({"default": {"tenant_multiplier": "5"}}, "default.tenant_multiplier", "with no quotes"),
        ({"plans": {"a": {"ip": "1/s"}}}, "plans.a.ip", "not set per plan"),
        ({"plans": {"a": {}, "A": {}}}, "plans.A", "twice"),
        ({"plans": {"a\0": {}}}, "plans.a\\x00", "letters"),
        ({"plans": {f"p{n}": {} for n in range(201)}}, "plans", "at most 200"),
        ({"routes": {"PSOT /a": {}}}, "routes.PSOT /a", "'POST'"),
        ({"routes": {"GET,PSOT /a": {}}}, "routes.GET,PSOT /a", "'PSOT'; did you mean 'POST'"),
        ({"routes": {"PROPPATCH /a": {}}}, "routes.PROPPATCH /a", "use 'GET', 'POST'"),
        ({"routes": {"GET api/a": {}}}, "routes.GET api/a", "starts with a slash"),
        ({"routes": {"https://a.test/b": {}}}, "routes.https://a.test/b", "no scheme or host"),
        ({"routes": {"^/a$": {}}}, "routes.^/a$", "regular expression"),
        ({"routes": {"/{a:ulid}": {}}}, "routes./{a:ulid}", "use str"),
        ({"routes": {"GET,PUT /a": {}, "PUT /a": {}}}, "routes.PUT /a", "same requests"),
        ({"routes": {"/a": {"not_exempt": True}}}, "routes./a.not_exempt", "use 'ip'"),
        ({"default": {"ip": [{"window_s": 3600}]}}, "default.ip.0.window_s", "in milliseconds"),
        (
            {"units": ["output_tokens"], "default": {"limits": "1 input_tokens/hour"}},
            "default.limits",
            "add it to the policy's units",
        ),
        ({"routes": {"GET /a?b=1": {}}}, "routes.GET /a?b=1", "no query"),
        ({"routes": {"GET /{a}": {}, "GET /{b}/": {}}}, "routes.GET /{b}/", "same requests"),
        ({"routes": {"/a": {"on_failure": "close"}}}, "routes./a.on_failure", "'closed'"),
        ({"routes": {"/a": {"exempt": True, "ip": "1/s"}}}, "routes./a.exempt", "can't go"),
        ({"routes": {"/a": {"limits": [f"1/{n}s" for n in range(1, 8)]}}}, "default.limits", "/a"),
    ],
)
def test_a_mistake_is_refused_with_its_place(data, place, text):
    assert text in mistakes(Policy.from_dict, data)[place]


def test_every_mistake_is_listed_at_once():
    data = {"default": {"ip": 5}, "plans": {"a": {"caps": 1}}, "routes": {"/a": {"cost": -1}}}
    assert set(mistakes(Policy.from_dict, data)) == {"default.ip", "plans.a.caps", "routes./a.cost"}


@pytest.mark.parametrize(
    ("data", "text"),
    [
        (b"[default]\nlimits = 5/minute", "line 2"),
        (b'{"default": }', "not valid JSON"),
        (CLEAN.encode("utf-16"), "UTF-8"),
        (b"#" * (MAX_POLICY_BYTES + 1), "larger than 1 MB"),
        (b"a = " + b"[" * 100_000, "nested"),
        (b"a." * 100_000 + b"a = 1", "dots"),
        (b"\r\n", "empty"),
    ],
    ids=range(7),
)
def test_an_unreadable_file_is_refused_with_the_cause(data, text):
    assert text in mistakes(parse_policy, data)["policy"]


def test_a_missing_file_is_named(tmp_path):
    assert "absent.toml" in mistakes(Policy.load, tmp_path / "absent.toml")["policy"]


@given(st.lists(st.sampled_from([*"/ *:{}<>%a.é", "{a}", "%20", "%C3%A9", ":path", "GET"])))
def test_any_route_that_is_accepted_reads_back_as_itself(parts):
    policy = BUILT_IN_POLICY
    with suppress(TidegateError):
        policy = Policy.from_dict({"routes": {"/" + "".join(parts): {"ip": "1/s"}}})
    assert Policy.from_dict(policy.document()) == policy


@pytest.mark.parametrize(
    ("text", "ending"),
    [
        ('[default]\r\nlimits =\xa0"5/hour"', r"invisible character '\xa0'"),
        ('[default]\rlimits = "5/hour"', r"invisible character '\r'"),
        ("[default]\r\nlimits =\r\n", "(at line 2, column 9)"),
        ("[default]\nlimits =", "(at end of document)"),
    ],
)
def test_an_invisible_mistake_is_spelled_out(text, ending):
    with pytest.raises(TidegateError) as caught:
        parse_policy(text.encode())
    assert caught.value.message.endswith(ending)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('[default]\n\xa0\xa0limits = "5/hour"', "a no-break space"),
        ('{\n\xa0"default": {}}', "(at line 2, column 1), where it has a no-break space"),
        ("\u200b[default]", "a zero width space"),
        (f"```toml\n{CLEAN}```", "line 1 is a Markdown fence"),
        ("Here it is:\n\n~~~\n{}\n~~~", "line 3 is a Markdown fence"),
        ("{}\n```", "line 2 is a Markdown fence"),
        ("[default]\nlimits = \u201c5/hour\u201d", "curly quote"),
        ('[default]\nlimits = "5/hour\u201d\n', "curly quote"),
        ("{\u201cdefault\u201d: {}}", "curly quote"),
        ("[default]\nlimits = 1,000 per hour", "a rate needs quotes"),
        ("[routes.POST /login]", "a route needs quotes"),
        ("[plans.Free tier]", "a name with a space needs quotes"),
        ("default:\n  limits: 5/hour", "name = value"),
        ('[routes."/a"]\nexempt = True', "true or false"),
        ('[routes."/a"]\ncost = 1,000', "no commas"),
        ('[routes."/a"]\non_failure = closed', "text needs quotes"),
        ('{"default": {},\n}', "no comma before }"),
        ('{\n// Ours\n"default": {}}', "no comments"),
        ("{'default': {}}", "double quotes"),
        ('// Ours\n{"default": {}}', "if it is JSON, remove the comment"),
        ('{"default": {"tenant_multiplier": NaN}}', "it has NaN"),
    ],
)
def test_a_syntax_error_names_its_cause(text, cause):
    assert cause in mistakes(parse_policy, text.encode())["policy"]


@pytest.mark.parametrize("methods", ["GET,POST", "post, get", "GET|POST", "GET POST", "GET/POST"])
def test_a_route_with_several_methods_has_one_counter_for_all_of_them(methods):
    policy = Policy.from_dict({"routes": {f"{methods} /login": {"ip": "2/hour"}}})
    assert [route.key for route in policy.routes] == ["GET /login", "POST /login"]
    assert Policy.from_dict(policy.document()) == policy
    app = wsgi.RateLimitMiddleware(wsgi_echo, gate=Gate("memory://"), policy=policy)
    lines = ["GET /login", "POST /login", "GET /login", "POST /login", "PUT /login"]
    assert [call_wsgi(app, line).status for line in lines] == [200, 200, 429, 429, 200]
