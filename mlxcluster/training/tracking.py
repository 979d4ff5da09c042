"""`--wandb`: a run's metrics and each node's hardware use, sent to Weights & Biases.

The client runs in a process of its own (`wandb_client.py`), behind a bounded queue. So whether
it crashes, hangs or is absent, training neither stops nor waits.
"""

import contextlib
import importlib.util
import json
import logging
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlxcluster.cluster import telemetry
from mlxcluster.passwords import masked
from mlxcluster.settings import Settings, options, setting

log = logging.getLogger(__name__)

MAX_UNSENT_LINES = 10_000
HARDWARE_EVERY_S = 1.0
CLOSING_S = 90.0  # For the client to give up on an unreachable server, and then to finish.
_HARDWARE = (
    "cpu_cores",
    "memory_bytes",
    "machine_memory",
    "device_busy",
    "device_memory_bytes",
    "bytes_per_s",
    "waiting",
)
# The text settings that are sent to W&B. No other is, such as a prompt or a URL.
_NAMES = (
    *("algo", "model", "data", "reward", "judge_model", "device", "local", "name", "encoding"),
    *("train_split", "validation_split", "test_split", "max_time", "max_memory", "teacher"),
    *("prompt_column", "completion_column", "text_column", "label_column", "chat_template_date"),
)


@dataclass(frozen=True, kw_only=True)
class TrackingSettings(Settings):
    """Tracking."""

    wandb: bool = setting(
        False, "Log to Weights & Biases. With WANDB_MODE=offline, only to the run folder."
    )
    wandb_project: str | None = setting(
        None, "By default WANDB_PROJECT, or else mlxcluster.", metavar="NAME"
    )


class Tracker:
    """Runs on the leader. `config` is shown with the run, so it may hold no secret."""

    def __init__(self, folder: Path, project: str | None, config: Mapping[str, Any]) -> None:
        self._unsent: queue.Queue[str | None] = queue.Queue()
        self._hardware_due = 0.0
        self._has_warned = False
        # In a session of its own, so that after Ctrl-C it still takes the last lines.
        self.client = subprocess.Popen(
            [sys.executable, "-m", "mlxcluster.training.wandb_client"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,
        )
        self._put({"folder": str(folder), "project": project, "config": dict(config)})
        self._threads = [threading.Thread(target=f, daemon=True) for f in (self._feed, self._hear)]
        for thread in self._threads:
            thread.start()

    def metrics(self, line: Mapping[str, Any], layer_norms: Mapping[str, float]) -> None:
        """A line of metrics.jsonl, and the norm of each layer's gradient."""
        if self._unsent.qsize() >= MAX_UNSENT_LINES:
            self._warn("W&B does not keep up, so steps are left out. metrics.jsonl has them all.")
            return
        values = {_chart(name): x for name, x in line.items() if isinstance(x, int | float)}
        values |= {f"grad_norm/{layer}": norm for layer, norm in layer_norms.items()}
        if time.monotonic() >= self._hardware_due:
            self._hardware_due = time.monotonic() + HARDWARE_EVERY_S
            values |= _hardware()
        self._put(values)

    def close(self, *, failed: bool) -> None:
        self._put(int(failed))
        self._unsent.put(None)
        try:
            self.client.wait(CLOSING_S)
        except subprocess.TimeoutExpired:
            self._warn(f"W&B did not finish in {CLOSING_S:g} s. metrics.jsonl has every step.")
        finally:
            self.client.kill()
            self.client.wait()
        for thread in self._threads:
            thread.join(5.0)

    def _put(self, message: object) -> None:
        self._unsent.put(json.dumps(message, default=str) + "\n")

    def _feed(self) -> None:
        assert self.client.stdin
        with contextlib.suppress(OSError), self.client.stdin as pipe:
            while (message := self._unsent.get()) is not None:
                pipe.write(message)
                pipe.flush()

    def _hear(self) -> None:
        assert self.client.stdout
        reason = "its client was ended"
        with self.client.stdout as pipe:
            for kind, _, text in (line.strip().partition(" ") for line in pipe):
                if kind == "error":
                    reason = text
                elif kind in ("info", "warning"):
                    log.log(logging.INFO if kind == "info" else logging.WARNING, text)
        if self.client.wait():
            self._warn(f"Nothing more goes to W&B: {reason.rstrip('.')}. The run goes on.")

    def _warn(self, text: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning(text)


@contextlib.contextmanager
def tracking(
    settings: TrackingSettings, folder: Path, config: Mapping[str, Any]
) -> Iterator[Tracker | None]:
    """`config` is the settings as the run stores them."""
    tracker, failed = None, True
    if settings.wandb and not importlib.util.find_spec("wandb"):
        log.warning("Nothing goes to W&B, since its client is missing: pip install wandb")
    elif settings.wandb:
        try:
            tracker = Tracker(folder, settings.wandb_project, _public(settings, config))
        except OSError as error:
            log.warning(f"Nothing goes to W&B, since its client did not start: {error}.")
    try:
        yield tracker
        failed = False
    finally:
        if tracker:
            tracker.close(failed=failed)


def _public(settings: Settings, config: Mapping[str, Any]) -> dict[str, Any]:
    """Only numbers, switches, choices and names, so a new free-text setting is never sent."""
    known = options(type(settings))
    texts = {name for name, x in known.items() if x.kind is str and not x.choices} - set(_NAMES)
    return {
        name: masked(value) if isinstance(value, str) else value
        for name, value in config.items()
        if name not in texts
    }


def _chart(metric: str) -> str:
    if metric == "step":
        return metric
    return metric.replace("_", "/", 1) if metric.startswith("val_") else f"train/{metric}"


def _hardware() -> dict[str, float]:
    """Each node's hardware metrics, from its heartbeats, at no extra traffic."""
    return {
        f"node {row['node']} ({row.get('host')})/{name}": row[name]
        for row in telemetry.nodes()
        for name in _HARDWARE
        if isinstance(row.get(name), int | float)
    }
