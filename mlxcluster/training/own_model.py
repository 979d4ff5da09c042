"""`mlxcluster.fit`: a program's own module, loss and data, in the one loop, by any algorithm."""

import hashlib
import json
import math
import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from mlxcluster.algorithms.own_loop import adopt_leader
from mlxcluster.arrays import DTYPES, Array, Backend, Host, Params, arrays_of, load_backend
from mlxcluster.arrays.streamed import load_tensor
from mlxcluster.cluster import program
from mlxcluster.cluster.placement import PlacementSettings
from mlxcluster.collectives import Group
from mlxcluster.errors import InputError, Misuse
from mlxcluster.models.modules import backend_of, between, from_module, view_of
from mlxcluster.models.segments import Context, Output, Segment, SegmentedModel
from mlxcluster.paths import expanded
from mlxcluster.settings import options, setting
from mlxcluster.training.application import Plan, Record, Summary
from mlxcluster.training.checkpoints import Checkpoint, Manifest, find_checkpoint, saved_steps
from mlxcluster.training.driver import train
from mlxcluster.training.resuming import FIT
from mlxcluster.training.run_folder import METRICS
from mlxcluster.training.sampler import Draw
from mlxcluster.training.segmented import MODEL_FILE, SegmentedWorkload
from mlxcluster.training.settings import TrainSettings

LR = {"adamw": 1e-3, "sgd": 0.1}
DEFAULTS = {"algo": FIT, "dtype": "fp32", "checkpoint_steps": 200}
PRINT_EVERY_S = 1.0

Pair = tuple[Host, Host]  # A batch's inputs and targets.


@dataclass(frozen=True, kw_only=True)
class FitSettings(TrainSettings):
    """Fitting."""

    batch_size: int = setting(64, "Examples in a step, over all ranks together.", at_least=1)


def fit(
    model: Any,
    loss: Callable[[Any, Any], Any],
    data: Any,
    *,
    validation: Any = None,
    resume: bool = False,
    **settings: Any,
) -> list[Record]:
    """Train an MLX or torch module in place, on every rank. Gives the lines of metrics.jsonl.

    `loss(outputs, targets)` gives a batch's mean, or a value for each example, or a dict of those
    with "loss" among them. `data` is a pair of arrays, or a sequence of pairs. `settings` are those
    of `mlxcluster train`. With `resume`, a run that `out` holds goes on.
    """
    group = program.init(backend=(backend := backend_of(model)))
    rank_env, placement, _ = program.joined_as()
    chosen = _settings(settings, placement)
    if backend != group.backend:
        raise Misuse(
            f"The model is for {backend}, and {group.name(group.rank)} runs {group.backend}. "
            f'Build it by group.backend, or call mlxcluster.init(backend="{backend}").'
        )
    module, examples = view_of(model), _Examples(data, "data")
    held_out = None if validation is None else _Examples(validation, "validation")
    chain = _with_loss(from_module(model), loss)
    if not chain.names("trainable"):
        raise Misuse("The model has no weights to train.")
    shapes = json.dumps(sorted(chain.tensors.items())).encode()
    checkpoint = _checkpoint(group, chosen, resume)
    group.agree({f"the tensor {name}": list(t.shape) for name, t in chain.tensors.items()})
    group.agree({"the number of held-out examples": len(held_out or ())})
    plan = Plan(
        settings=chosen,
        model_name=type(model).__name__,
        examples=len(examples),
        examples_per_step=chosen.batch_size,
        per_step_flag="batch_size",
        updates_per_step=1,
        validation_examples=len(held_out or ()),
        fingerprints={
            "the model": hashlib.sha256(shapes).hexdigest()[:16],
            "the data": f"{len(examples)} examples",
        },
        summary={},
        step_summary=f"{chosen.batch_size} examples",
        preview={},
        build=lambda xp, dtype: _OwnWorkload(chain, xp, dtype, chosen.seed, examples, held_out),
        model=chain,
        resume=checkpoint,
    )
    xp, lines = load_backend(backend, group.device), _Lines(quiet=group.rank > 0)
    group, folder, step, *_ = train(chosen, lambda day: plan, xp, rank_env, group, lines, lines)
    program.go_on_with(group)

    if group.rank == 0:
        last = folder.checkpoint_path(step) / MODEL_FILE
        for name in chain.names("trainable", "buffer"):
            module.write(name, load_tensor(last, name))
    adopt_leader(module, chain.names("trainable", "buffer"), group)
    return group.gather_json(group.rank == 0 and list(folder.read(METRICS)))[0]


class _Examples:
    def __init__(self, data: Any, name: str) -> None:
        self._data = data
        self._is_pair = isinstance(data, tuple) and all(hasattr(x, "shape") for x in data)
        if self._is_pair and (len(data) != 2 or len(data[0]) != len(data[1])):
            lengths = " and ".join(str(len(x)) for x in data)
            raise Misuse(f"{name} must be inputs and as many targets, not arrays of {lengths}.")
        if self._is_pair:
            self._data = tuple(map(_on_host, data))
        elif not (hasattr(data, "__len__") and hasattr(data, "__getitem__")) or (
            len(data) and not (isinstance(data[0], tuple | list) and len(data[0]) == 2)
        ):
            raise Misuse(
                f"{name} must be (inputs, targets), or a sequence of (input, target) such as a "
                f"torch Dataset, not this {type(data).__name__}."
            )
        if not len(self):
            raise Misuse(f"{name} has no example.")

    def __len__(self) -> int:
        return len(self._data[0] if self._is_pair else self._data)

    def take(self, rows: Sequence[int]) -> Pair:
        if self._is_pair:
            return self._data[0][list(rows)], self._data[1][list(rows)]
        inputs, targets = zip(*(map(_on_host, self._data[row]) for row in rows), strict=True)
        return np.stack(inputs), np.stack(targets)


class _OwnWorkload(SegmentedWorkload):
    def __init__(
        self,
        model: SegmentedModel,
        xp: Backend,
        dtype: str,
        seed: int,
        train: _Examples,
        validation: _Examples | None,
    ) -> None:
        super().__init__(model, xp, dtype, seed)
        self.train, self.validation = train, validation or train

    def batch(self, draws: Sequence[Draw]) -> Pair:
        return self.train.take([draw.example for draw in draws])

    def held_out(self, examples: Sequence[int]) -> Pair:
        return self.validation.take(examples)


class _Lines:
    """A `Display` and a `RankLog` that print plain lines to the program's own output."""

    def __init__(self, *, quiet: bool) -> None:
        self._quiet = quiet
        self._total_steps, self._printed_at = 0, -math.inf

    def write_to(self, path: Path) -> None:
        pass

    def speak(self, is_on: bool) -> None:
        self._quiet = not is_on

    def summary(self, summary: Summary) -> None:
        self._print("\n".join(f"{heading:8}{text}" for heading, text in summary.items()))

    def start(self, step: int, total_steps: int) -> None:
        self._total_steps = total_steps

    def phase(self, what: str) -> None:
        pass

    def metrics(self, line: Record) -> None:
        if "loss" in line:
            now = time.monotonic()
            if now < self._printed_at + PRINT_EVERY_S and line["step"] < self._total_steps:
                return
            self._printed_at = now
        shown = (f"{k} {x:.4g}" for k, x in line.items() if k == "loss" or k.startswith("val_"))
        self._print("  ".join([f"step {line['step']}/{self._total_steps}", *shown]))

    def _print(self, text: str) -> None:
        if not self._quiet:
            print(text, flush=True)


def _settings(given: dict[str, Any], placement: PlacementSettings) -> FitSettings:
    for name in given.keys() & {"algo", *options(PlacementSettings)}:
        raise InputError(f"fit() takes no {name}. Ranks are placed by `mlxcluster run` and init().")
    plain = {k: os.fspath(x) if isinstance(x, os.PathLike) else x for k, x in given.items()}
    settings = FitSettings.merge(DEFAULTS, vars(placement), FitSettings.check(plain, "fit()"))
    return replace(settings, lr=LR[settings.optimizer] if settings.lr is None else settings.lr)


def _checkpoint(group: Group, settings: FitSettings, resume: bool) -> Checkpoint | None:
    """The checkpoint to resume from, as found by the leader, which alone has the folder."""
    if resume and not settings.out:
        raise InputError("fit(resume=True) needs out=, the folder of the run to go on with.")
    out = expanded(settings.out or "")
    if not group.gather_json(bool(settings.out and saved_steps(out)))[0]:
        return None
    if not resume:
        raise InputError(f"{out} holds another run. Pass a new out=, or resume=True.")
    found = find_checkpoint(out) if group.rank == 0 else None
    path, manifest = group.gather_json(found and [str(found.path), asdict(found.manifest)])[0]
    if (then := manifest["settings"]["optimizer"]) != settings.optimizer:
        raise InputError(f"{out} was trained with {then}, which a resume cannot change.")
    _check_protection(group, settings, manifest["settings"], out)
    return Checkpoint(Path(path), Manifest(**manifest))


def _check_protection(group: Group, now: FitSettings, then: dict[str, Any], out: Path) -> None:
    """Refuse a resume with weaker encryption, which cannot be restored once ranks connect."""
    if group.size > 1 and then.get("encrypt") and now.encrypt is None:
        flag, argument = "--encrypt", "encrypt=True"
    elif then["transport"] == "socket" != group.transport and now.transport == "auto":
        flag, argument = "--transport socket", 'transport="socket"'
    else:
        return
    raise InputError(f"{out} was trained with {flag}. Pass that again, or call init({argument}).")


def _with_loss(model: SegmentedModel, loss: Callable[[Any, Any], Any]) -> SegmentedModel:
    def read(context: Context, tensors: Params, _: Array | None) -> Output:
        x = context.xp.asarray(context.batch[0])
        is_float = "float" in context.xp.dtype(x)
        return Output(context.xp.astype(x, context.dtype) if is_float else x)

    def score(context: Context, tensors: Params, outputs: Array | None) -> Output:
        xp, targets = context.xp, context.batch[1]
        if arrays_of(outputs).name == xp.name and xp.dtype(outputs) in DTYPES.values():
            outputs = xp.astype(outputs, "float32")
        found = loss(outputs, xp.asarray(targets))
        terms = found if isinstance(found, Mapping) else {"loss": found}
        if "loss" not in terms or any(arrays_of(x).name != xp.name for x in terms.values()):
            raise Misuse(f'loss must give a {xp.name} array, or a dict of them with "loss" in it.')
        sums = {
            name: xp.sum(xp.astype(x, "float32")) * (len(targets) / math.prod(x.shape))
            for name, x in terms.items()
        }
        return Output(None, sums)

    ends = Segment("input", (), read), Segment("loss", (), score)
    return between(ends[0], model, ends[1], lambda batch: len(batch[1]))


def _on_host(x: Any) -> Host:
    xp = arrays_of(x)
    return np.asarray(x) if xp.name == "numpy" else xp.to_host(x)
