"""`mlxcluster doctor --report`: runs the checks one by one, and goes on past any that fails."""

import contextlib
import functools
import importlib.metadata
import os
import platform
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

import psutil

from mlxcluster import __version__, units
from mlxcluster.arrays import capacity, load_backend
from mlxcluster.arrays.hardware import hardware_of
from mlxcluster.doctor import compute, speed
from mlxcluster.doctor.child import CheckFailed
from mlxcluster.doctor.equality import Equality
from mlxcluster.doctor.harness import AS_GPU, Harness
from mlxcluster.doctor.page import Table, anonymized, page
from mlxcluster.doctor.random_model import QWEN_0_5B, SMALL
from mlxcluster.doctor.speed import Figure, Race, Speed, Work
from mlxcluster.errors import first_line
from mlxcluster.lm.source import ModelSource

T = TypeVar("T")

_PACKAGES = {"mlx": ("mlx", "mlx-lm"), "torch": ("torch", "transformers", "peft", "trl")}
_FAILED = "failed"


class Device(NamedTuple):
    name: str  # As --device takes it.
    product: str
    free_bytes: int
    dtype: str


class Report:
    def __init__(self, harness: Harness, show: Callable[[str, str], None]) -> None:
        """`show` is told each check's name and result as it ends, with no name or path masked."""
        self._harness, self._show, self._began = harness, show, time.monotonic()
        self._private = [str(harness.folder)]
        self._machine = Table("Machine", ["Part", "Found"], rows=_machine(harness.backend))
        self._results = Table("Results", ["Check", "Result", "Detail"])
        self._speed = Table(
            "Speed", ["Work", "Ours", "Peer", "Its rate", "Ratio", "Our memory", "Its", "Ratio"]
        )
        self._problems = Table("Problems", ["Check", "Error"])

    @property
    def failures(self) -> int:
        return len(self._problems.rows)

    def markdown(self) -> str:
        verdict = f"**{units.count(self.failures, 'check')} failed.**"
        took = f" It took {units.duration(time.monotonic() - self._began)}."
        tables = self._problems, self._machine, self._results, self._speed
        return page((verdict if self.failures else "All checks passed.") + took, tables)

    def find_device(self) -> Device | None:
        harness = self._harness
        describe = functools.partial(harness.start, _describe, harness.backend, harness.device)
        device = self._attempt("Device", lambda: Device(*describe().result().value))
        if device:
            text = f"{device.product} ({device.name}), with {units.size(device.free_bytes)} free"
            self._machine.rows.append(["Device", text])
            self._show("Device", text)
        return device

    def check(self, name: str, check: Callable[[], str]) -> None:
        if detail := self._attempt(name, check):
            self._show(name, detail)
        self._results.rows.append([name, "passed" if detail else _FAILED, detail or ""])

    def check_results(self, device: Device) -> None:
        harness = self._harness
        tested = "A GPU's code on the CPU" if device.name == "cpu" else "The device"
        self._results.note = f"{tested} against the CPU in fp32, on a tiny random model."
        self_test = functools.partial(harness.start, _self_test, harness.backend, harness.device)
        self.check("Array operations", lambda: self_test().result().value)
        for name, check in Equality(harness).checks().items():
            self.check(name, check)

    def speed_of(self, device: Device, work: Work, source: ModelSource | None = None) -> Speed:
        """On that model, or else on a random one that suits the device."""
        harness = self._harness.on(device.name)
        if device.name.startswith("cuda:"):  # TRL would spread over all that it sees.
            index, visible = int(device.name[5:]), os.environ.get("CUDA_VISIBLE_DEVICES")
            own = visible.split(",")[index] if visible else str(index)
            harness = harness.on("cuda:0", CUDA_VISIBLE_DEVICES=own)
        shape = SMALL if device.name == "cpu" else QWEN_0_5B
        model = f"random qwen2 model ({_shape(shape)})"
        if source:
            self._private.append(str(source.folder))
            quantized = "quantized " * source.is_quantized
            model = f"{quantized}{source.model_type} model ({_shape(source.text_config)})"
        is_forced = device.name == "cpu" and harness.environment.get(AS_GPU) == "1"
        self._speed.note = (
            f"A {model} in {device.dtype}, with LoRA of rank 8 for training. Prompts have "
            f"{work.prompt_characters} characters, and completions up to {work.max_tokens} tokens. "
            f"Rates are medians after {speed.WARM_UP} rounds of warm-up. Memory is the peak of "
            f"{'the process' if device.name == 'cpu' else 'the device'}. A ratio is ours to the "
            f"peer's.{' Ours ran the code of a GPU.' * is_forced}"
        )

        def folder() -> str:
            return str(source.folder) if source else harness.random_model(shape)

        return Speed(harness, folder, device.dtype, work)

    def race(self, races: Iterable[Race]) -> None:
        for race in races:
            ours, theirs, absent = self._attempt(race.work, race.ours), None, _FAILED
            if missing := race.missing():
                absent = f"not run: pip install {' '.join(missing)}"
            else:
                theirs = self._attempt(f"{race.work}, by {race.peer}", race.theirs)
            our_rate = f"{ours.rate:.4g} {race.unit}" if ours else _FAILED
            their_rate = f"{theirs.rate:.4g} {race.unit}" if theirs else absent
            self._show(race.work, f"{our_rate}; {race.peer}: {their_rate}")
            rates, memories = zip(ours or Figure(0), theirs or Figure(0), strict=True)
            sizes = [units.size(x) if x else "" for x in memories]
            rated = [our_rate, race.peer, their_rate, _ratio(*rates)]
            self._speed.rows.append([race.work, *rated, *sizes, _ratio(*memories)])

    def _attempt(self, name: str, work: Callable[[], T]) -> T | None:
        try:
            return work()
        except Exception as error:  # Whatever it is, it belongs in the report.
            is_ours = isinstance(error, CheckFailed)
            text = str(error) if is_ours else f"{type(error).__name__}: {first_line(error)}"
            self._show(name, f"FAILED. {text}")
            self._problems.rows.append([name, anonymized(text, self._private)[:400]])
            return None
        finally:
            self._harness.kill_children()


def _ratio(ours: float | None, theirs: float | None) -> str:
    return f"{ours / theirs:.2f}" if ours and theirs else ""


def _shape(config: Mapping[str, Any]) -> str:
    keys = {"num_hidden_layers": "layers", "hidden_size": "width", "vocab_size": "vocabulary"}
    return ", ".join(f"{word} {config[key]}" for key, word in keys.items() if key in config)


def _machine(backend: str) -> list[Any]:
    # Not Linux's release, which a custom kernel may end with its builder's name.
    system = f"{platform.system()} {platform.mac_ver()[0] or platform.win32_ver()[0]}".strip()
    memory = units.size(psutil.virtual_memory().total)
    versions = [f"mlxcluster {__version__}", f"Python {platform.python_version()}"]
    for name in _PACKAGES[backend]:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions.append(f"{name} {importlib.metadata.version(name)}")
    return [
        ["System", f"{system}, {platform.machine()}, {os.cpu_count()} cores, {memory}"],
        ["Software", ", ".join(versions)],
    ]


def _describe(backend: str, device: str) -> Device:
    xp = load_backend(backend, device)
    dtype = "bf16" if xp.device != "cpu" and xp.fast_bfloat16() else "fp32"
    return Device(xp.device, hardware_of(xp.device).product(), capacity.free_bytes(xp), dtype)


def _self_test(backend: str, device: str) -> str:
    findings = list(compute.self_test_of(load_backend(backend, device)))
    if wrong := [finding.text for finding in findings if finding.fatal]:
        raise CheckFailed("; ".join(wrong))
    return "; ".join(finding.text for finding in findings)
