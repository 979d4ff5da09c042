"""What the report's checks run on: a scratch folder, and mlxcluster's commands as children."""

import contextlib
import json
import math
import os
import random
import re
import string
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from mlxcluster.doctor.child import CheckFailed, Child, run_command
from mlxcluster.doctor.random_model import write_model

AS_GPU = "MLXCLUSTER_AS_GPU"
_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "WANDB_MODE": "disabled"}


def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """For any model, a group's rewards all but never tie."""
    return [float(sum(ids) % 1009) for ids in completion_ids]


def flags(**values: Any) -> list[str]:
    return [f"--{k.replace('_', '-')}" + f"={v}" * (v is not True) for k, v in values.items()]


def metrics(run: Path, key: str = "step_seconds") -> list[dict[str, Any]]:
    """The lines that have this key."""
    text = (run / "metrics.jsonl").read_text(encoding="utf-8")
    return [line for line in map(json.loads, text.split("\n")[:-1]) if key in line]


def texts(count: int, characters: int, seed: str) -> list[str]:
    letters = random.Random(seed)
    return ["".join(letters.choices(string.ascii_lowercase, k=characters)) for _ in range(count)]


@dataclass(frozen=True)
class Harness:
    folder: Path
    backend: str
    device: str
    timeout_s: float  # For each child.
    environment: Mapping[str, str]
    deadline: float = math.inf
    children: list[Child] = field(default_factory=list)

    def on(self, device: str, **variables: str) -> "Harness":
        return replace(self, device=device, environment={**self.environment, **variables})

    def start(
        self, function: Callable[..., Any] | str, *arguments: Any, peak: bool = False
    ) -> Child:
        """With `peak`, the memory that is measured is the device's."""
        timeout_s = min(self.timeout_s, self.deadline - time.monotonic())
        if timeout_s <= 0:
            raise CheckFailed("No time was left for it")
        if not isinstance(function, str):
            function = f"{function.__module__}:{function.__name__}"
        device, folder = self.device if peak else "cpu", self.new_folder()
        child = Child(function, arguments, device, folder, self.environment, timeout_s)
        self.children.append(child)
        return child

    def kill_children(self) -> None:
        while self.children:
            self.children.pop().kill()

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.folder))

    def random_model(self, shape: Mapping[str, int]) -> str:
        folder = self.folder / "-".join(map(str, shape.values()))
        if not folder.exists():
            draft = self.new_folder() / "model"
            self.start(write_model, str(draft), shape).result()
            draft.rename(folder)
        return str(folder)

    def train(
        self, rows: Sequence[Mapping[str, Any]], *, peak: bool = False, **settings: Any
    ) -> tuple[Child, Path]:
        """Starts `mlxcluster train`. Gives its run folder too."""
        folder = self.new_folder()
        data, run = folder / "rows.jsonl", folder / "run"
        data.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
        settings |= {"data": data, "out": run, "val_examples": 0, "checkpoint_steps": 0}
        if settings["algo"] == "grpo":
            settings["reward"] = f"{__file__}:reward"
        return self._command("train", settings, peak=peak), run

    def serve(self, **settings: Any) -> "Server":
        return Server(self._command("serve", settings | {"port": 0}))

    def _command(self, name: str, settings: Mapping[str, Any], *, peak: bool = False) -> Child:
        words = flags(backend=self.backend, device=self.device, **settings)
        return self.start(run_command, name, *words, peak=peak)


@contextlib.contextmanager
def open_harness(
    backend: str, device: str, timeout_s: float, total_s: float = math.inf
) -> Iterator[Harness]:
    """Its children are offline, and see none of the user's settings, keys or runs."""
    with tempfile.TemporaryDirectory(prefix="mlxcluster-", ignore_cleanup_errors=True) as folder:
        environment = {
            name: value
            for name, value in os.environ.items()
            if name == AS_GPU or not name.startswith("MLXCLUSTER_")
        }
        environment |= _OFFLINE | {"MLXCLUSTER_HOME": str(Path(folder, "home"))}
        deadline = time.monotonic() + total_s
        harness = Harness(Path(folder), backend, device, timeout_s, environment, deadline)
        try:
            yield harness
        finally:
            harness.kill_children()


class Server:
    """A client of `mlxcluster serve` on loopback."""

    def __init__(self, child: Child) -> None:
        self._child = child
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def complete(self, prompts: Sequence[str], max_tokens: int) -> list[dict[str, Any]]:
        """Greedy, and all at once."""
        self._child.wait_for(self._url)
        url = f"{self._url()}/completions"

        def ask(prompt: str) -> dict[str, Any]:
            body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0}
            request = urllib.request.Request(url, json.dumps(body).encode())
            request.add_header("Content-Type", "application/json")
            with self._opener.open(request, timeout=self._child.left_s) as response:
                return json.load(response)

        with ThreadPoolExecutor(len(prompts)) as pool:
            return list(pool.map(ask, prompts))

    def _url(self) -> str | None:
        found = re.search(r"http://127\.0\.0\.1:\d+/v1", self._child.output())
        return found[0] if found else None
