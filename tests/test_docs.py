import re
import runpy

import pytest

from tests.support import ROOT


@pytest.mark.parametrize("name", ["settings_page", "models_table"])
def test_what_a_script_writes_is_current(name):
    script = runpy.run_path(str(ROOT / f"scripts/{name}.py"))
    assert script["PAGE"].read_text("utf-8") == script["page"](), f"run python -m scripts.{name}"


@pytest.mark.parametrize(
    "page", [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.name
)
def test_links_lead_somewhere(page):
    for file, heading in re.findall(r"\]\((?!https:)([^)#]+)#?([^)]*)\)", page.read_text("utf-8")):
        assert (page.parent / file).exists(), file
        if heading:
            titles = re.findall(r"(?m)^#+ (.*)", (page.parent / file).read_text("utf-8"))
            assert heading in [title.lower().replace(" ", "-") for title in titles]
