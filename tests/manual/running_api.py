"""A REST framework API with customers, moved to Tidegate by the guide's own blocks."""

import json
import shutil
import sys
from contextlib import contextmanager

import urllib3

from tests.manual.pages import ROOT, block, filled
from tests.manual.terminal import fields
from tests.support.processes import Service, free_port, wait_until

PROJECT = {
    "manage.py": """
import os, sys
from django.core.management import execute_from_command_line
os.environ["DJANGO_SETTINGS_MODULE"] = "settings"
execute_from_command_line(sys.argv)
""",
    "settings.py": """
SECRET_KEY, ALLOWED_HOSTS, ROOT_URLCONF = "unused", ["*"], "urls"
INSTALLED_APPS = ["rest_framework", "rest_framework_api_key"]
DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "shop.db"}}
REST_FRAMEWORK = {
    "UNAUTHENTICATED_USER": None,
    "DEFAULT_AUTHENTICATION_CLASSES": [],
    "DEFAULT_RENDERER_CLASSES": ["rest_framework.renderers.JSONRenderer"],
    "DEFAULT_PERMISSION_CLASSES": ["rest_framework_api_key.permissions.HasAPIKey"],
}
""",
    "urls.py": """
from django.http import HttpResponse
from django.urls import path
from rest_framework.decorators import api_view
from rest_framework.response import Response

orders = api_view(["GET"])(lambda request: Response(["A-17"]))
urlpatterns = [path("api/orders/", orders), path("about/", lambda request: HttpResponse())]
""",
    "tests.py": """
from rest_framework.test import APITestCase
from rest_framework_api_key.models import APIKey

class Orders(APITestCase):
    def status(self, key):
        return self.client.get("/api/orders/", HTTP_AUTHORIZATION=f"Api-Key {key}").status_code

    def test_a_key_works_until_it_is_revoked(self):
        record, key = APIKey.objects.create_key(name="acme")
        self.assertEqual({self.status(key) for _ in range(150)}, {200})
        record.revoked = True
        record.save()
        self.assertEqual(self.status(key), 403)

    def test_a_wrong_key_is_refused(self):
        self.assertEqual(self.status("wrong"), 403)
""",
    "issue_keys.py": """
import datetime, json
from rest_framework_api_key.models import APIKey
past, future = (datetime.datetime(year, 1, 1, tzinfo=datetime.UTC) for year in (2020, 2999))
def issue(name, **fields):
    return APIKey.objects.create_key(name=name, **fields)[1]
keys = {"acme": issue("acme"), "other": issue("Müller, Söhne", expiry_date=future)}
keys |= {"expired": issue("acme", expiry_date=past), "revoked": issue("acme", revoked=True)}
print(json.dumps(keys))
""",
}


def guide(phrase):
    return block("add-to-a-running-api.md", phrase).text


@contextmanager
def serving(terminal, project):
    """Yields a function from a key and a path to the status that the API answers with."""

    def status(key, path="/api/orders/"):
        headers = {"Authorization": f"Api-Key {key}"} if key else {}
        return pool.request("GET", path, headers=headers).status

    port, env = free_port(), terminal.env | {"TIDEGATE_SECRET_KEY": project.secret_key}
    command = [sys.executable, "manage.py", "runserver", "--noreload", f"127.0.0.1:{port}"]
    with (
        Service(command, port, terminal.folder / f"api-{port}.log", cwd=terminal.folder, env=env),
        urllib3.HTTPConnectionPool("127.0.0.1", port, retries=False) as pool,
    ):
        yield status


def move_over(terminal, project, replay, load, watch):
    def write(name, text):
        with (terminal.folder / name).open("w" if name.endswith("toml") else "a") as file:
            file.write(filled(text, terminal.real))

    def run_its_tests():
        terminal.type("python manage.py test 2> test.log")
        assert "Ran 2 tests" in (terminal.folder / "test.log").read_text()

    for name, text in PROJECT.items():
        write(name, text)
    terminal.type("python manage.py migrate")
    keys = json.loads(terminal.type("python manage.py shell -v 0 -c 'import issue_keys'")[0])
    acmes_keys = f"/v1/keys?project_id={project.id}&external_id=acme&status=active"
    dead = [keys["expired"], keys["revoked"], None]

    write("tidegate.toml", guide("shadow = true"))
    shutil.copy(ROOT / "examples/access.log", terminal.folder)
    assert "shadow-key.1m" in terminal.type(replay)[0]

    write("export_keys.py", guide("csv.writer"))
    *_, dry_run, imported = map(fields, terminal.type(load))
    assert (dry_run["imported"], imported["imported"], imported["tenants_created"]) == tuple("332")

    write("settings.py", guide("MIDDLEWARE =") + "TEST_RUNNER = 'runner.Runner'\n")
    write("runner.py", guide("class Runner"))
    with serving(terminal, project) as status:
        assert {status(keys["acme"]) for _ in range(65)} == {200}
        assert [status(key) for key in (keys["other"], *dead)] == [200, 403, 403, 403]
        wait_until(lambda: "shadow-key.1m=5" in terminal.type(watch)[0])
        wait_until(lambda: project.ok("GET", acmes_keys)["data"][0]["last_used_at"])

    write("tidegate.toml", guide("public = false"))
    assert "Warning" not in terminal.type("tidegate policy apply tidegate.toml")[0]
    write("permissions.py", guide("class HasTidegateKey"))
    write(
        "settings.py",
        "REST_FRAMEWORK['DEFAULT_PERMISSION_CLASSES'] = ['permissions.HasTidegateKey']\n",
    )
    (old,) = project.ok("GET", acmes_keys)["data"]
    new = project.ok("POST", f"/v1/keys/{old['id']}/rotate", {"grace_seconds": 3_600})["key"]
    with serving(terminal, project) as status:
        assert [status(key) for key in dead] + [status(None, "/about/")] == [401, 401, 401, 200]
        assert [status(key) for key in (keys["acme"], new) * 30 + (new,)] == [200] * 60 + [429]
        assert status(keys["other"]) == 200
        terminal.type("tidegate tenant reset acme")
        assert status(keys["acme"]) == 200

    terminal.real["https://limits.example"] = f"http://127.0.0.1:{free_port()}"
    write("settings.py", guide("MIDDLEWARE ="))  # Its tests need no server.
    run_its_tests()
