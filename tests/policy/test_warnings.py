import json
import re
from pathlib import Path

import pytest

from tests.support.cli import invoke
from tidegate._core.policy import parse_policy
from tidegate._core.policy.warnings import MAX_POLICY_WARNINGS, policy_warnings


def warnings(document):
    file = json.dumps(document).encode()
    return policy_warnings(parse_policy(file), file)


@pytest.mark.parametrize(
    ("path", "advice"),
    [
        ("/items/[id]", "write /items/{id}"),
        ("/docs/[[...slug]]", "write /docs/{slug:path}"),
        ("/users/:user-id/:name.json", "write /users/{user_id}/{name}.json"),
        ("/items/$id/${part}", "write /items/{id}/{part}"),
        ("/items/[0-9]+", "write {id:int} for digits"),
        (r"/items/\d+", "not a regular expression"),
        ("/(a|b)/.+", "not a regular expression"),
        ("/items/%d", "{name} for any one segment"),
        ("/login, /signup", "a route for each"),
    ],
)
def test_another_router_s_syntax_gets_a_warning_with_what_to_write(path, advice):
    [warning] = warnings({"routes": {f"GET {path}": {}}})
    assert warning.startswith(f"routes.GET {path}: ") and advice in warning


@pytest.mark.parametrize(
    "document",
    [
        {"routes": dict.fromkeys(["/a:batch", "/$metadata", "/People({id})", "/c++/:id"], None)},
        {"default": {"limits": "100/m; 5 PER MINUTE burst 9", "quotas": "7/MO"}},
        {"default": {"limits": [{"rate": "7/month", "algorithm": "calendar"}]}},
        {"plans": {"a": {"limits": "7200/hour"}, "b": {"limits": "500/second; 100/minute"}}},
        {"default": {"ip": [], "limits": "unlimited"}},
        {"units": ["tokens"], "default": {"limits": "900,000 tokens/minute"}},
        {"default": {"limits": [{"rate": "9000/minute", "shadow": True}, "1/second"]}},
    ],
)
def test_a_sound_policy_gets_no_warning(document):
    assert warnings(document) == []


@pytest.mark.parametrize(
    ("document", "words"),
    [
        (
            {"default": {"ip": [], "limits": ["1/s", {"rate": "10000/M"}]}},
            "default.limits.1.rate: M in '10000/M' means a minute. Write '10000/month' or",
        ),
        ({"plans": {"a": {"limits": ["1/s", "900 per Month"]}}}, "move it to `quotas`"),
        ({"plans": {"a": {"limits": "unlimited"}}}, "still holds each address to 120/minute"),
        ({"routes": {"/a": {"ip": "500/minute"}}}, "routes.* /a.ip: one address can't reach 500"),
        (
            {"plans": {"a": {"limits": "10/second"}}, "routes": {"/a": {"cost": 25}}},
            "plans.a.limits: 10/second never admits * /a, which costs 25",
        ),
    ],
)
def test_a_limit_that_will_not_do_what_it_says_gets_a_warning(document, words):
    assert any(words in warning for warning in warnings(document))


@pytest.mark.parametrize(
    "rate", ["7201/hour", "200/second", "10/second", "200/second; 8000/hour", "6,000,000/30d"]
)
def test_the_address_limit_that_a_warning_offers_makes_the_plan_reachable(rate):
    plans = {"plans": {"pro": {"limits": rate}}}
    [warning] = warnings(plans)
    assert warning.startswith("plans.pro.limits: one address can't reach")
    assert (
        warnings(plans | {"default": {"ip": re.search(r"Raise that one to (.+)\.", warning)[1]}})
        == []
    )


def test_a_list_of_warnings_that_is_cut_says_so():
    found = warnings({"routes": {f"/{number}/[id]": {} for number in range(150)}})
    assert (len(found), found[-1]) == (
        MAX_POLICY_WARNINGS + 1,
        "There are more than these 100 warnings.",
    )


def test_policy_check_warns_apart_from_its_output_and_still_passes(tmp_path):
    (tmp_path / "policy").write_text('[routes."/items/[id]"]\nip = "5/M"')
    result = invoke(["policy", "check", str(tmp_path / "policy"), "--json"])
    assert (result.exit_code, result.stderr.count("Warning: ")) == (0, 2)
    assert list(json.loads(result.stdout)["routes"]) == ["* /items/[id]"]
    example = Path(__file__).parents[2] / "examples/tidegate.toml"
    assert invoke(["policy", "check", str(example)]).stderr == ""
