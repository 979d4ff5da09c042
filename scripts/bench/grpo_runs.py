"""What the GRPO benchmarks share: the work, and running it in processes of their own."""

import json
import os
import secrets
import socket
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from mlxcluster.doctor import harness
from mlxcluster.doctor.harness import metrics as metrics

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM_PROMPT = "Summarize the post in one sentence."
GROUP_SIZE, MAX_TOKENS, LR = 8, 64, 1e-7
# For timing: a reward that never ties, and a rate too small to change the completions' lengths.
STEADY = {"reward": f"{harness.__file__}:reward", "lr": LR, "val_examples": 0}


def chat(prompt: Any) -> list[dict[str, str]]:
    return [{"role": "system", "content": SYSTEM_PROMPT}, {"role": "user", "content": prompt}]


def median_prompt(data: str | None) -> Any:
    from mlxcluster.data import DataSettings, load_dataset

    prompts = sorted((e.prompt for e in load_dataset(DataSettings(data=data)).train), key=len)
    return prompts[len(prompts) // 2]


def write_prompts(path: Path, prompts: Sequence[Any]) -> Path:
    path.write_text("".join(json.dumps({"prompt": p}) + "\n" for p in prompts), encoding="utf-8")
    return path


def write_metrics(run: Path, records: Sequence[Mapping[str, float]]) -> None:
    (run / "metrics.jsonl").write_text("".join(json.dumps(x) + "\n" for x in records))


def mean_of(run: Path, key: str) -> float:
    """Over all steps but the first, which warms up."""
    return statistics.fmean(line[key] for line in metrics(run)[1:])


def command(*words: str, **flags: Any) -> list[str]:
    return [sys.executable, "-m", "mlxcluster", *words, *harness.flags(**flags)]


def train(**flags: Any) -> list[str]:
    usual = {"device": "cpu", "dtype": "fp32", "group_size": GROUP_SIZE, "max_tokens": MAX_TOKENS}
    return command("train", algo="grpo", **usual | flags)


def by_hand(ranks: int, *, shaped: bool) -> dict[str, Any]:
    """All variables but RANK, for ranks with a thread each on loopback or on a shaped link."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        variables = {"MASTER_PORT": probe.getsockname()[1], "WORLD_SIZE": ranks}
    variables |= {"MASTER_ADDR": "10.0.0.1" if shaped else "127.0.0.1"}
    variables |= {"MLXCLUSTER_TOKEN": secrets.token_hex(16)}
    threads = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
    return variables | dict.fromkeys(threads, 1)


class Comparison:
    """A table of speed and memory, with ratios to the contender in its first line."""

    def __init__(self, against: str) -> None:
        self._first: tuple[float, float] | None = None
        print(f"{'':18}  s/step  peak GB  steps/s and memory, against {against}")

    def add(self, contender: str, run: Path, gigabytes: float, remark: str = "") -> None:
        seconds = mean_of(run, "step_seconds")
        self._first = self._first or (seconds, gigabytes)
        ratios = f"{self._first[0] / seconds:6.2f}x {gigabytes / self._first[1]:6.2f}x"
        print(f"{contender:18}  {seconds:6.1f}  {gigabytes:7.2f}  {ratios}  {remark}", flush=True)


class Child:
    """A process whose output is shown only if it fails."""

    def __init__(self, words: Sequence[str], variables: Mapping[str, Any] | None = None) -> None:
        self._output = tempfile.TemporaryFile()  # noqa: SIM115  (closed by `wait`)
        given = {"HF_HUB_DISABLE_TELEMETRY": 1, **(variables or {})}
        environment = os.environ | {name: str(value) for name, value in given.items()}
        self.process = subprocess.Popen(
            words, stdout=self._output, stderr=self._output, env=environment
        )

    def wait(self) -> float:
        """Its peak resident gigabytes."""
        _, self.process.returncode, usage = os.wait4(self.process.pid, 0)
        if self.process.returncode:
            self._fail()
        self._output.close()
        return usage.ru_maxrss / (1e9 if sys.platform == "darwin" else 1e9 / 1024)

    def check_alive(self) -> None:
        if self.process.poll() is not None:
            self._fail()

    def _fail(self) -> NoReturn:
        self._output.seek(0)
        sys.exit(f"{self.process.args} failed:\n{self._output.read().decode()[-3000:]}")
