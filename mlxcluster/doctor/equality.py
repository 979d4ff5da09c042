"""The device's results against the CPU's, from the commands that a user runs.

Without a GPU, a GPU's code on the CPU is compared with the CPU's own.
"""

import functools
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors.numpy import load_file

from mlxcluster.arrays import Host
from mlxcluster.doctor.child import CheckFailed
from mlxcluster.doctor.harness import AS_GPU, Harness, texts
from mlxcluster.doctor.random_model import TINY
from mlxcluster.lm import find_model

# Of what a run has learned, relative to its norm.
TOLERANCES = {"fp32": 1e-3, "bf16": 0.05}
# SGD, because Adam would hide a gradient of the wrong scale.
_TRAINING = {"steps": 3, "optimizer": "sgd", "lr": 0.05, "max_grad_norm": 0, "dtype": "fp32"}
_SFT = {"algo": "sft", "batch_size": 4}
_GRPO = {"algo": "grpo", "prompts_per_step": 2, "group_size": 4, "max_tokens": 12}
_TEXTS = [text[: 9 + 5 * i] for i, text in enumerate(texts(12, 64, "equality"))]
_ROWS = [{"prompt": a, "completion": b} for a, b in zip(_TEXTS, reversed(_TEXTS), strict=True)]


class Learned(NamedTuple):
    update: Host  # LoRA's second matrices, which start at zero.
    completions: list[str]

    @classmethod
    def of(cls, run: Path) -> "Learned":
        tensors = load_file(f"{find_model(str(run)).adapter}/adapters.safetensors")
        update = [tensors[name].ravel() for name in sorted(tensors) if name.endswith("lora_b")]
        rollouts = run / "rollouts.jsonl"
        lines = rollouts.read_bytes().splitlines() if rollouts.exists() else []
        return cls(np.concatenate(update), [json.loads(line)["completion"] for line in lines])


class Equality:
    """Each check says how close the results are, or raises `CheckFailed`."""

    def __init__(self, harness: Harness) -> None:
        self._device = harness.on(harness.device, **{AS_GPU: "1"})
        self._cpu = harness.on("cpu", **{AS_GPU: "0"})
        self._references: dict[str, Learned] = {}

    def checks(self) -> dict[str, Callable[[], str]]:
        train, backend = self._training, self._device.backend
        return {
            "SFT": functools.partial(train, _SFT),
            "SFT in bf16": functools.partial(train, _SFT, dtype="bf16"),
            "GRPO": functools.partial(train, _GRPO),
            "GRPO in 4 bits": functools.partial(train, _GRPO | {"quantize": 4}),
            "Serving": self._serving,
            "SFT in two stages": functools.partial(train, _SFT, local=2, parallel="pipeline"),
            f"Two ranks, over {backend}": functools.partial(
                train, _SFT, local=2, parallel="dp", transport=backend
            ),
        }

    def _training(self, task: dict[str, Any], **on_the_device: Any) -> str:
        settings = {"model": self._cpu.random_model(TINY), **_TRAINING, **task}
        child, run = self._device.train(_ROWS, **settings | on_the_device)
        if str(task) not in self._references:
            on_the_cpu, its_run = self._cpu.train(_ROWS, **settings)
            on_the_cpu.result()
            self._references[str(task)] = Learned.of(its_run)
        child.result()
        if dropped := re.search(r".* over sockets\.", child.output()):
            raise CheckFailed(dropped[0])
        tolerance = TOLERANCES[on_the_device.get("dtype", "fp32")]
        return compare(Learned.of(run), self._references[str(task)], tolerance)

    def _serving(self) -> str:
        model = self._cpu.random_model(TINY)
        servers = [side.serve(model=model, dtype="fp32") for side in (self._device, self._cpu)]
        found, expected = (
            [reply["choices"][0]["text"] for reply in server.complete(_TEXTS, 16)]
            for server in servers
        )
        return _compare_completions(found, expected)


def compare(found: Learned, expected: Learned, tolerance: float) -> str:
    parts = []
    if expected.completions:
        parts.append(_compare_completions(found.completions, expected.completions))
    error = np.linalg.norm(found.update - expected.update) / np.linalg.norm(expected.update)
    parts.append(f"the update is {error:.0e} from the CPU's, where {tolerance:.0e} is allowed")
    if not error <= tolerance:
        raise CheckFailed(parts[-1])
    return "; ".join(parts)


def _compare_completions(found: list[str], expected: list[str]) -> str:
    same = sum(a == b for a, b in zip(found, expected, strict=True))
    text = f"{same} of {len(expected)} completions are the same"
    if same < len(expected):
        raise CheckFailed(f"only {text}")
    return text
