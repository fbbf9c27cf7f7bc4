"""The packed tarball, installed in an empty project as its README says, runs that README."""

import json
import os
import re
import shutil

import pytest
import urllib3

from tests.support.processes import Service, free_port, program, wait_until
from tests.support.project import Project, bearer
from tests.support.typescript import SDK, run

pytestmark = pytest.mark.slow

README = (SDK / "README.md").read_text()
(INSTALL,) = re.findall(r"```sh\n(.*?)```", README, re.DOTALL)
EXAMPLES = re.findall(r"```ts\n(.*?)```", README, re.DOTALL)
POLICY = {"units": ["tokens"], "default": {"limits": ["100/hour", "4,100 tokens/hour"]}}
TSC = SDK / "node_modules/typescript/bin/tsc"


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    """A project that has installed nothing but the tarball."""
    folder = tmp_path_factory.mktemp("package")
    ignored = shutil.ignore_patterns("node_modules", "dist", "*.tgz")
    shutil.copytree(SDK, folder / "tidegate/sdk/typescript", ignore=ignored)
    (app := folder / "app").mkdir()
    (app / "package.json").write_text('{"type": "module"}')
    run("bash", "-ec", INSTALL.replace("path/to", str(folder)), cwd=app)
    return app


@pytest.fixture(scope="module")
def with_frameworks(app):
    pins = json.loads((SDK / "package.json").read_text())["devDependencies"]
    names = ["express", "fastify", "hono", "@hono/node-server", "@types/express", "@types/node"]
    folder = shutil.copytree(app, app.with_name("with-frameworks"))
    run("npm", "install", *(f"{name}@{pins[name]}" for name in names), cwd=folder)
    for number, example in enumerate(EXAMPLES):
        (folder / f"example{number}.ts").write_text(example)
    options = ["--strict", "--skipLibCheck", "--module", "nodenext", "--target", "es2022"]
    run("node", TSC, *options, "--types", "node", *folder.glob("*.ts"), cwd=folder)
    return folder


def test_it_passes_publint_and_are_the_types_wrong(app):
    (tarball,) = app.parent.rglob("tidegate-0.2.0.tgz")
    run("node", SDK / "node_modules/.bin/publint", "--strict", tarball)
    run("node", SDK / "node_modules/.bin/attw", tarball)


def test_it_is_imported_and_required_with_no_framework_installed(app):
    assert not (app / "node_modules/express").exists()
    (app / "both.cjs").write_text("""
        for (const path of ["", "/express", "/fastify", "/hono"]) {
          const required = Object.keys(require(`tidegate${path}`)).sort();
          import(`tidegate${path}`).then((imported) => {
            require("node:assert").deepEqual(Object.keys(imported), required);
            console.log(...required);
          });
        }
    """)
    names = {"ReserveRefused", "Tidegate", "TidegateError", "verifyWebhook", "middleware"}
    assert set(run("node", "both.cjs", cwd=app).split()) == names


def test_its_types_need_no_framework_and_no_types_of_node(app):
    source = 'import { Tidegate } from "tidegate"; new Tidegate().reserve("1/day", { key: "k" });'
    for name in ("typed.mts", "typed.cts"):
        (app / name).write_text(source)
    options = ["--strict", "--noEmit", "--module", "node16", "--target", "es2022"]
    run("node", TSC, *options, "typed.mts", "typed.cts", cwd=app)


def test_the_lock_file_names_no_download_address():
    packages = json.loads((SDK / "package-lock.json").read_text())["packages"]
    assert len(packages) > 1 and not [name for name in packages if "resolved" in packages[name]]


@pytest.mark.parametrize("number", range(len(EXAMPLES)))
def test_an_example_of_the_readme_runs(number, with_frameworks, server):
    project, port = Project(server, POLICY), free_port()
    key, url = project.new_key(), f"http://127.0.0.1:{port}"
    owner, example = {"tenant_id": key["tenant_id"]}, EXAMPLES[number]
    script = with_frameworks / f"example{number}.js"
    text = script.read_text().replace("3000", str(port)).replace("tg_live_…", key["key"])
    if "verifyWebhook" in example:
        webhook = project.ok("POST", "/v1/webhooks", owner | {"url": f"{url}/hooks"})
        text = text.replace("whsec_…", webhook["secret"])
    # The default time-out is not what this is about, and a loaded machine can reach it.
    script.write_text(text.replace("new Tidegate()", "new Tidegate({ timeoutMs: 20000 })"))
    env = {"TIDEGATE_SECRET_KEY": project.secret_key, "TIDEGATE_PROJECT_ID": project.id}
    env["TIDEGATE_URL"] = server.url
    if "3000" not in example:
        run("node", script, **env)
        return
    log = script.with_suffix(".log")
    with (
        Service([program("node"), script], port, log, env=os.environ | env) as service,
        urllib3.HTTPConnectionPool("127.0.0.1", port, headers=bearer(key)) as pool,
    ):
        if "verifyWebhook" in example:
            assert pool.request("POST", "/hooks", json={}).status == 401
            project.ok("POST", "/v1/events", owner | {"type": "invoice.paid", "data": {}})
            wait_until(lambda: "invoice.paid" in service.output())
        else:
            assert pool.request("POST", "/chat").json() == {"tenant": key["tenant_id"]}
            assert pool.request("POST", "/chat").json()["code"] == "RATE_LIMITED"
            verdict = project.verify(key, cost=0, amounts={"tokens": 0})["verdict"]
            assert [limit["remaining"] for limit in verdict["limits"]][:2] == [99, 3_980]
