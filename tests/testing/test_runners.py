"""An application's own suite, under pytest and under Django's and unittest's runners."""

import subprocess
import sys

import pytest

from tests.manual.pages import block

SETTINGS = """
SECRET_KEY, ROOT_URLCONF = "unused", "urls"
MIDDLEWARE = ["tidegate.django.RateLimitMiddleware"]
TIDEGATE = {"gate": "memory://"}
TEST_RUNNER = "runner.Runner"
"""
URLS = """
from django.http import HttpResponse
from django.urls import path
from tidegate.django import throttle

@throttle("2/minute")
def view(request):
    return HttpResponse(getattr(request.tidegate.caller, "key", "nobody"))

urlpatterns = [path("", view)]
"""
DJANGO_TESTS = """
from django.test import RequestFactory, SimpleTestCase
from tidegate import Caller
from tidegate.testing import disabled, isolated
from urls import view

class Base(SimpleTestCase):
    def thrice(self):
        return [self.client.get("/").status_code for _ in range(3)]

class Unaware(Base):
    def test_is_never_limited(self):
        assert self.thrice() == [200] * 3

    def test_with_a_clock(self):
        clock = self.enterContext(isolated())
        assert self.thrice() == [200, 200, 429]
        clock.advance(60)
        assert self.thrice() == [200, 200, 429]

    @disabled(caller=Caller(key="k1"))
    def test_directly(self):
        assert view(RequestFactory().get("/")).content == b"k1"

@isolated()
class Limited(Base):
    def test_one(self):
        assert self.thrice() == [200, 200, 429]

    async def test_two(self):
        assert [(await self.async_client.get("/")).status_code for _ in range(3)][1:] == [200, 429]
"""
UNITTEST_TESTS = """
import unittest
from tidegate import Gate
from tidegate.testing import disabled, isolated

gate = Gate()

def passes():
    return gate.check("2/minute", key="u").allowed

@isolated()
class Base(unittest.TestCase):
    pass

class Inherits(Base):
    def setUp(self):
        assert passes()

    def test_one(self):
        assert [passes(), passes()] == [True, False]

    test_two = test_one

@disabled()
class Replaces(Base):
    def test_all_pass(self):
        assert passes() and passes() and passes()

class Waits(unittest.IsolatedAsyncioTestCase):
    @disabled()
    async def test_all_pass(self):
        assert passes() and passes() and passes()
"""
PYTEST_TESTS = """
import sys
import pytest

def test_nothing_is_imported_or_replaced_until_it_is_asked_for(request):
    assert "tidegate" not in sys.modules and "tidegate_clock" not in request.fixturenames

@pytest.mark.parametrize("turn", [1, 2])
def test_each_has_fresh_counters(tidegate_clock, turn):
    from test_cases import passes
    assert [passes(), passes(), passes()] == [True, True, False]
    tidegate_clock.advance(60)
    assert passes()
"""
PYTEST = "-p no:asyncio -p no:cacheprovider -p no:schemathesis -p no:hypothesispytest -W error -q"


def run(folder, files, *arguments):
    for name, text in files.items():
        (folder / name).write_text(text)
    command = [sys.executable, *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.mark.parametrize("processes", ["1", pytest.param("2", marks=pytest.mark.slow)])
def test_djangos_runner(tmp_path, processes):
    files = {"settings.py": SETTINGS, "urls.py": URLS, "test_views.py": DJANGO_TESTS}
    files["runner.py"] = block("test-your-application.md", "DiscoverRunner").text
    arguments = "-m", "django", "test", "--settings", "settings", "--parallel", processes
    assert "Ran 5 tests" in run(tmp_path, files, *arguments)


def test_unittests_runner(tmp_path):
    assert "Ran 4 tests" in run(tmp_path, {"test_cases.py": UNITTEST_TESTS}, "-m", "unittest")


def test_the_fixture_is_there_and_changes_nothing_unasked(tmp_path):
    files = {"test_cases.py": UNITTEST_TESTS, "test_fixture.py": PYTEST_TESTS}
    assert "3 passed" in run(tmp_path, files, "-m", "pytest", *PYTEST.split(), "test_fixture.py")


@pytest.mark.slow
def test_pytest_runs_decorated_classes_and_may_start_after_tidegate(tmp_path):
    program = f"import pytest, tidegate; raise SystemExit(pytest.main({PYTEST.split()}))"
    assert "4 passed" in run(tmp_path, {"test_cases.py": UNITTEST_TESTS}, "-c", program)
