"""Writes docs/settings.md from the settings' own declarations."""

import itertools
from pathlib import Path

from applications.grpo import APPLICATION
from mlxcluster.cli.flags import describe, metavar
from mlxcluster.cli.request import OWN_FLAGS
from mlxcluster.settings import options

PAGE = Path(__file__).parents[1] / "docs/settings.md"
INTRODUCTION = """\
<!-- Written by scripts/settings_page.py. -->
# Settings

The flags of `mlxcluster train --algo grpo`. All but the first three are also keys of a
[settings file](runs.md#settings-files): `--max-tokens 96` is `max_tokens: 96`.
"""


def table(rows: list[tuple[str, str]]) -> str:
    cells = [(f"`{flag.strip()}`", text) for flag, text in rows]
    lines = [" | ".join(cell.replace("|", "\\|") for cell in row) for row in cells]
    return "\n| Flag | Meaning |\n|---|---|\n" + "".join(f"| {line} |\n" for line in lines)


def page() -> str:
    own = [
        (f"{', '.join(names)} {d.get('metavar', '')}", d["help"]) for names, d in OWN_FLAGS.items()
    ]
    text = INTRODUCTION + table(own)
    for section, group in itertools.groupby(
        options(APPLICATION.settings).values(), lambda o: o.section
    ):
        text += f"\n## {section}\n" + table(
            [(f"{o.flag} {metavar(o)}", describe(o)) for o in group]
        )
    return text


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
