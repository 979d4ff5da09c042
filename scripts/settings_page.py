"""Writes docs/settings.md from the settings' own declarations."""

from importlib.metadata import entry_points
from pathlib import Path

from mlxcluster.cli import (
    bench,
    dashboard,
    doctor,
    export,
    gc,
    generate,
    job,
    join,
    peers,
    plot,
    resources,
    serve,
    status,
    stop,
    submit,
    terminal,
    up,
    worker,
)
from mlxcluster.cli.flags import describe, metavar
from mlxcluster.cli.train_arguments import OWN_FLAGS
from mlxcluster.cluster.placement import PlacementSettings
from mlxcluster.settings import Option, options

PAGE = Path(__file__).parents[1] / "docs/settings.md"
INTRODUCTION = """\
<!-- Written by scripts/settings_page.py. -->
# Settings

Every command but `run` takes `--config FILE`, a [settings file](runs.md#settings-files)
whose keys are the flags' names: `--max-tokens 96` is `max_tokens: 96`.
"""


def table(rows: list[tuple[str, str]]) -> str:
    cells = [(f"`{flag.strip()}`", text) for flag, text in rows]
    lines = [" | ".join(cell.replace("|", "\\|") for cell in row) for row in cells]
    return "\n| Flag | Meaning |\n|---|---|\n" + "".join(f"| {line} |\n" for line in lines)


def rows(some: list[Option]) -> list[tuple[str, str]]:
    return [(f"{', '.join([o.flag, *o.aliases])} {metavar(o)}", describe(o)) for o in some]


def section(title: str, commands: dict[str, type], first: list[tuple[str, str]]) -> str:
    """What all the commands share, and then each one's own."""
    by_command = {name: list(options(cls).values()) for name, cls in commands.items()}
    common = [
        o for o in next(iter(by_command.values())) if all(o in own for own in by_command.values())
    ]
    text = f"\n## {title}\n" + table(first + rows(common))
    for name, every in by_command.items():
        if own := [option for option in every if option not in common]:
            text += f"\n### {name}\n" + table(rows(own))
    return text


def page() -> str:
    def installed(group: str, *names: str) -> dict[str, type]:
        points = entry_points(group=f"mlxcluster.{group}")
        return {name: points[name].load().settings for name in names}

    own = [
        (f"{', '.join(names)} {d.get('metavar', '')}", d["help"]) for names, d in OWN_FLAGS.items()
    ]
    applications = installed(
        "applications", "grpo", "sft", "dpo", "distill", "pretrain", "classify"
    )
    text = INTRODUCTION + section("train", applications, own)
    text += section("run", {"run": PlacementSettings}, [])
    text += "\n## train, run, join, serve and up\n" + table(list(terminal.FLAGS.items()))
    text += section("eval", installed("evaluators", "summarization", "gsm8k", "reward"), [])
    for name in ("judge-check", "compare"):
        text += section(f"eval {name}", installed("evaluators", name), [])
    for module in (
        serve,
        generate,
        export,
        plot,
        join,
        status,
        dashboard,
        stop,
        peers,
        doctor,
        bench,
    ):
        name = module.__name__.rpartition(".")[2]
        text += section(name, {name: module.COMMAND.settings}, [])
    text += section("up", {"up": up.UpSettings}, [])
    text += section("submit", {"submit": submit.SubmitSettings}, [])
    for name, module in (("job", job), ("worker", worker), ("resources", resources)):
        text += section(name, {f"{name} {x}": y.settings for x, y in module.COMMANDS.items()}, [])
    text += section("gc", {"gc": gc.GcSettings}, [])
    return text


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
