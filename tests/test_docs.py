"""The manual follows the code."""

import re
import runpy
from pathlib import Path

import pytest

from fastlb.protocol.routes import ROUTES

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize(("maker", "name"), [("make_options", "options"), ("make_states", "architecture")])
def test_pages_that_follow_the_code_are_current(maker, name):
    page = runpy.run_path(str(ROOT / f"docs/{maker}.py"))["page"]
    assert (ROOT / f"docs/{name}.md").read_text() == page(), "run `make docs`"


def test_every_route_is_described():
    text = (ROOT / "docs/api.md").read_text() + (ROOT / "docs/rl.md").read_text()
    assert {route.path for route in ROUTES} <= set(re.findall(r"[` ](/[^`? ]*)", text))


def anchors_of(page):
    """GitHub makes these from the headings."""
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in re.findall(r"(?m)^#+ (.*)", prose)}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors_of(target), path


def test_pages_that_the_code_names_exist():
    files = [*ROOT.glob("fastlb/**/*.py"), *ROOT.glob("engine_launch/**/*.py"), *ROOT.glob("deploy/chart/**/*.*")]
    names = {name for path in files for name in re.findall(r"docs/\w+\.md", path.read_text())}
    assert [name for name in names if not (ROOT / name).exists()] == []


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\(docs/(\w+\.md)\)", (ROOT / "README.md").read_text()))
    assert listed == {page.name for page in ROOT.glob("docs/*.md")}
