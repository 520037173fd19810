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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []
