import re
import runpy

import pytest

from tests.support import ROOT


def test_the_settings_page_is_current():
    script = runpy.run_path(str(ROOT / "scripts/settings_page.py"))
    assert script["PAGE"].read_text("utf-8") == script["page"](), "run scripts/settings_page.py"


@pytest.mark.parametrize(
    "page", [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.name
)
def test_links_lead_somewhere(page):
    for file, heading in re.findall(r"\]\((?!https:)([^)#]+)#?([^)]*)\)", page.read_text("utf-8")):
        assert (page.parent / file).exists(), file
        if heading:
            titles = re.findall(r"(?m)^#+ (.*)", (page.parent / file).read_text("utf-8"))
            assert heading in [title.lower().replace(" ", "-") for title in titles]
