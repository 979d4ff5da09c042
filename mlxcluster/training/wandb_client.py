"""The process that talks to Weights & Biases for a `Tracker`.

It reads lines of JSON: one about the run, one for each step, and last an exit code. It answers
with lines that begin with "info", "warning" or "error".
"""

import json
import os
import secrets
import shlex
import sys
from pathlib import Path
from typing import Any

from mlxcluster.errors import first_line

PATIENCE_S = 30.0


def main() -> None:
    run = _start(**json.loads(sys.stdin.readline()))
    # W&B's own step cannot go back, as ours does after a resume from an earlier checkpoint.
    run.define_metric("step", hidden=True)
    run.define_metric("*", step_metric="step")
    exit_code = 1  # Unless the leader sends another before it exits.
    for message in (json.loads(line) for line in sys.stdin if line.endswith("\n")):
        if isinstance(message, dict):
            run.log(message)
        else:
            exit_code = message
    run.finish(exit_code)


def _start(folder: str, project: str | None, config: dict[str, Any]) -> Any:
    import wandb

    def init(**details: Any) -> Any:
        settings = wandb.Settings(
            console="off",
            silent=True,
            init_timeout=float(os.environ.get("WANDB_INIT_TIMEOUT") or PATIENCE_S),
            finish_timeout=PATIENCE_S,
            # These would describe this helper process, and only the leader's machine.
            x_disable_stats=True,
            x_disable_meta=True,
            x_disable_machine_info=True,
            # A remote's URL may hold a password, and a diff anything.
            disable_git=True,
            disable_code=True,
            save_code=False,
            **details,
        )
        return wandb.init(
            project=project or os.environ.get("WANDB_PROJECT") or "mlxcluster",
            name=os.environ.get("WANDB_NAME") or "/".join(Path(folder).resolve().parts[-2:]),
            id=_run_id(Path(folder, "wandb", "run-id")),
            resume="allow",
            dir=folder,
            config=config,
            allow_val_change=True,
            settings=settings,
        )

    try:
        run = init()
    except wandb.Error as error:
        _say("warning", f"W&B is offline for this run: {first_line(error)}")
        wandb.teardown()  # The attempt that timed out still holds the run's id.
        run = init(mode="offline")
    if run.offline:
        _say("info", f"To upload to W&B: wandb sync {shlex.quote(str(Path(run.dir).parent))}")
    elif run.url:
        _say("info", f"W&B: {run.url}")
    return run


def _run_id(path: Path) -> str:
    """The W&B run id. It is kept in the run folder, so that a resume continues the curves."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(os.environ.get("WANDB_RUN_ID") or secrets.token_hex(6), encoding="utf-8")
    return path.read_text(encoding="utf-8").strip()


def _say(kind: str, text: str) -> None:
    sys.stdout.buffer.write(f"{kind} {text}\n".encode(errors="replace"))
    sys.stdout.buffer.flush()


if __name__ == "__main__":
    try:
        main()
    except Exception as error:
        _say("error", first_line(error))
        sys.exit(1)
