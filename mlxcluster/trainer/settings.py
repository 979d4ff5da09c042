"""A Trainer's arguments, under Lightning's names."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from mlxcluster.errors import InputError, Misuse
from mlxcluster.jobs.environment import entries_of
from mlxcluster.jobs.spec import MAX_NODES, MAX_PROCESSES
from mlxcluster.settings import Settings, setting

_PRECISIONS = {"32": "32-true", "fp32": "32-true", "bf16": "bf16-mixed"}
_PRECISIONS |= {"16": "16-mixed", "fp16": "16-mixed"}
# As in Lightning, when nothing else ends the training.
DEFAULT_EPOCHS = 1000


@dataclass(frozen=True, kw_only=True)
class TrainerSettings(Settings):
    """Fitting."""

    max_epochs: int | None = setting(None, "Passes over the data.", at_least=0)
    max_steps: int | None = setting(None, "Optimizer steps.", at_least=0)
    accelerator: Literal["auto", "cpu", "gpu", "metal", "mps", "cuda"] = setting(
        "auto", "Where to compute."
    )
    devices: int | None = setting(
        1, "Processes on each node. None is one a GPU.", at_least=1, at_most=MAX_PROCESSES
    )
    num_nodes: int = setting(1, "Workers of the queue.", at_least=1, at_most=MAX_NODES)
    target: Literal["auto", "local", "cluster"] = setting("auto", "Whose machines.")
    precision: Literal["32-true", "bf16-mixed", "16-mixed"] = setting("32-true", "Of the compute.")
    accumulate_grad_batches: int = setting(1, "Batches a step.", at_least=1)
    gradient_clip_val: float | None = setting(None, "The gradient's greatest norm.", at_least=0)
    sync_batchnorm: bool = setting(True, "Normalize over the whole batch, not a rank's share.")
    log_every_n_steps: int = setting(50, "Steps between lines.", at_least=1)
    enable_progress_bar: bool = setting(True, "Print those lines.")
    enable_checkpointing: bool = setting(True, "Keep a run folder.")
    default_root_dir: str = setting(".", "Where checkpoints/ goes.")
    inputs: tuple[str, ...] = setting((), "More files for the cluster, as for submit --input.")
    env: tuple[str, ...] = setting((), "Variables for the cluster, as for submit --env.")

    @staticmethod
    def of(arguments: dict[str, Any]) -> "TrainerSettings":
        given = {name: x for name, x in arguments.items() if x is not None}
        given |= {x: None for x in ("devices", "max_steps") if given.get(x) in ("auto", -1)}
        given |= {x: str(given[x]) for x in ("precision", "default_root_dir") if x in given}
        if given.get("precision") in _PRECISIONS:
            given["precision"] = _PRECISIONS[given["precision"]]
        if isinstance(given.get("inputs"), list | tuple):
            given["inputs"] = [str(path) for path in given["inputs"]]
        if isinstance(given.get("env"), Mapping):
            given["env"] = entries_of(given["env"])
        try:
            settings = TrainerSettings.merge(TrainerSettings.check(given, "Trainer"))
        except InputError as error:
            raise Misuse(str(error)) from None
        if settings.target == "local" and settings.num_nodes > 1:
            raise Misuse(
                f"target='local' is one node, not {settings.num_nodes}. For more processes on "
                "this machine, raise devices."
            )
        return settings

    @property
    def epochs(self) -> float:
        if self.max_epochs is not None:
            return self.max_epochs
        return DEFAULT_EPOCHS if self.max_steps is None else float("inf")

    @property
    def uses_the_queue(self) -> bool:
        return self.target == "cluster" or self.num_nodes > 1
