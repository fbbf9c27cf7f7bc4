"""Runs the TypeScript SDK's own tests against a real server, and holds it equal to Python's."""

import json
import random

import pytest

from tests.support.project import Project
from tests.support.typescript import SDK, build, run
from tests.typescript.vectors import ANSWERS, limits_of
from tidegate import Gate, Limit

VECTORS = json.loads((SDK / "test/vectors.json").read_text())


@pytest.fixture(scope="module", autouse=True)
def built():
    build()


@pytest.mark.parametrize("file", sorted(file.name for file in SDK.glob("test/*.test.js")))
def test_the_sdks_own_tests_pass(file, server):
    admin = {"TEST_URL": server.url, "TEST_ADMIN_KEY": server.workspace["secret_key"]}
    output = run("node", "--expose-gc", "--test-reporter=tap", f"test/{file}", **admin)
    assert "# fail 0\n" in output and "# pass 0\n" not in output


@pytest.mark.parametrize("kind", ANSWERS)
def test_python_gives_the_shared_vectors(kind):
    cases = VECTORS[kind]
    assert [case | {"expected": ANSWERS[kind](case["given"])} for case in cases] == cases


def test_generated_rates_are_read_alike(tmp_path):
    choose = random.Random(18)
    valid = [c["given"] for c in VECTORS["limits"] if c["expected"] and isinstance(c["given"], str)]
    pieces = [
        "",
        "",
        *[*"01,_/;smera", "per", "burst", "000"],
        " ",
        " ",
        "\t",
        " requests",
    ]

    def mutated():
        text = choose.choice(valid)
        for _ in range(choose.randint(1, 2)):
            at = choose.randint(0, len(text))
            text = text[:at] + choose.choice(pieces) + text[at + choose.randint(0, 1) :]
        return text

    cases = [
        {"given": text, "expected": limits_of(text)} for text in (mutated() for _ in range(5_000))
    ]
    assert 500 < sum(case["expected"] is not None for case in cases) < 4_500
    (file := tmp_path / "vectors.json").write_text(json.dumps(VECTORS | {"limits": cases}))
    run("node", "test/vectors.test.js", TEST_VECTORS=str(file))


def test_both_languages_spend_one_counter(server):
    project = Project(server)
    script = """
        import { Tidegate } from "tidegate";
        const limits = ["5/hour; 900 tokens/day", { rate: "9/day burst 20", scope: "tenant" }];
        const given = { key: "Ada@example.com", tenant: "é".repeat(60), amounts: { tokens: 100 } };
        await new Tidegate({ namespace: "my shop", timeoutMs: 20000 }).check(limits, given);
    """
    settings = {"TIDEGATE_SECRET_KEY": project.secret_key, "TIDEGATE_PROJECT_ID": project.id}
    run("node", "--input-type=module", "--eval", script, TIDEGATE_URL=server.url, **settings)
    limits = ["5/hour; 900 tokens/day", Limit.parse("9/day burst 20", scope="tenant")]
    with Gate(server.url, namespace="my shop", **project.options) as gate:
        verdict = gate.check(limits, key="Ada@example.com", tenant="é" * 60, amounts={"tokens": 1})
    assert [limit.remaining for limit in verdict.limits] == [3, 799, 18]
