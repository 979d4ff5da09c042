import re
import runpy
import subprocess

import pytest

from tests.support import ROOT, needs_program


@pytest.mark.parametrize("name", ["settings_page", "models_table", "counterparts_page"])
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


@needs_program("openssl")
@pytest.mark.parametrize("page", ["serving.md", "launchers.md"])
def test_the_command_that_makes_a_key_shows_it(page):
    [line] = re.findall(r"(?m)^.*openssl rand.*", (ROOT / "docs" / page).read_text("utf-8"))
    variable = re.search(r"(\w+)=", line)[1]
    script = f"{line}\nprintenv {variable}"
    shown, exported = subprocess.check_output(["sh", "-c", script], text=True).split()
    assert shown == exported and len(shown) == 32
