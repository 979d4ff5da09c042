"""Writes docs/counterparts.md from the table that also answers an unknown name."""

from pathlib import Path

from mlxcluster.settings.counterparts import COUNTERPARTS, Counterpart

PAGE = Path(__file__).parents[1] / "docs/counterparts.md"
INTRODUCTION = """\
<!-- Written by scripts/counterparts_page.py. -->
# TRL's and mlx-lm's settings

Their names, and [ours](settings.md) as keys of a file or keywords of `mlxcluster.train`. As a flag,
`max_tokens` is `--max-tokens`. A name that is not listed is the same here, such as `temperature`,
`top_k`, `warmup_ratio` or `seed`. Given one of their files as `--config`, `mlxcluster train` lists
every line that needs a change. [`mlxcluster.trl`](trl.md) takes TRL's names as they are.
"""


def line(row: Counterpart) -> str:
    theirs = ", ".join(f"`{name}`" for name in row.theirs.split())
    ours = f"`{row.ours}`" if row.ours else "No effect" if row.is_optional else "Not supported"
    return f"| {theirs}{f' ({row.algo})' * bool(row.algo)} | {ours} | {row.note} |\n"


def page() -> str:
    text = INTRODUCTION
    for library, rows in COUNTERPARTS.items():
        text += f"\n## {library}\n\n| {library} | Here | Note |\n|---|---|---|\n"
        text += "".join(map(line, sorted(rows, key=lambda row: (not row.ours, row.is_optional))))
    return text


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
