"""The manual is current, its links lead somewhere, and what it names exists."""

import re
import tomllib

from scripts.reference import cli_commands, pages
from tests.manual.pages import PAGES, ROOT
from tidegate._server.app import create_app
from tidegate._server.settings import Settings


def test_the_reference_is_not_stale():
    stale = [file.name for file, text in pages().items() if file.read_text() != text]
    assert stale == [], "run python -m scripts.reference"


def test_every_link_leads_somewhere_and_every_page_is_listed():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if str(page.relative_to(ROOT)) not in readme] == []


def test_the_files_that_the_architecture_names_exist():
    files = [str(file) for file in (ROOT / "src").rglob("*")]
    files += [str(file) for file in (ROOT / "tests/support").iterdir()]
    names = re.findall(r"`([\w/]+\.(?:py|lua|js))`", (ROOT / "docs/architecture.md").read_text())
    missing = [name for name in names if not any(file.endswith(f"/{name}") for file in files)]
    assert missing == ["_core/algorithms/NAME.py", "_counters/redis/lua/NAME.lua"]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def named(pattern):
    text = "".join(page.read_text() for page in PAGES if page.parent.name != "reference")
    found = set(re.findall(pattern, text))
    assert found, pattern
    return found


def test_the_variables_and_codes_that_it_names_exist():
    source = "".join(file.read_text() for file in (ROOT / "src").rglob("*.py"))
    known = set(re.findall(r"\w+", source))
    known |= {f"TIDEGATE_{name.upper()}" for name in Settings.model_fields}
    others = {
        "COUNTERS_URL",
        "HTTP_PROXY",
        "INSTALLED_APPS",
        "PROOF_EXAMPLES",
        "SCRIPT_NAME",
        "SSL_CERT_FILE",
        "STRIPE_API_KEY",
        "TEST_REDIS_SERVER",
        "TEST_RUNNER",
    }
    assert named(r"`([A-Z]+(?:_[A-Z]+)+)[`=]") - known - others == set()


def test_the_extras_that_it_installs_exist():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    assert named(r'pip install "\.\[(\w+)\]"') <= set(extras)


def test_the_routes_that_it_names_exist():
    def shape(path):
        return re.sub(r"{.*?}", "{}", path)

    # With a Redis URL, which nothing connects to, building the application touches no file.
    paths = create_app(Settings(redis_url="redis://unused.invalid")).openapi()["paths"]
    known = {(method.upper(), shape(path)) for path in paths for method in paths[path]}
    routes = named(r"`([A-Z, ]+) (/(?:v1|runflow|health)/[^`?]+)")
    used = {(method, shape(path)) for methods, path in routes for method in methods.split(", ")}
    assert used - known == set()


def test_the_commands_that_it_names_exist():
    known = {path.removeprefix("tidegate "): command for path, command in cli_commands()}
    for line in named(r"`tidegate (\w[^`]*)`"):
        (name,) = [name for name in known if f"{line} ".startswith(f"{name} ")]
        options = {option for each in known[name].params for option in each.opts}
        assert set(re.findall(r"--[\w-]+", line)) <= options, line
