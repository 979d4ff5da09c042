"""GRPO, SFT and serving, timed beside the backend's own libraries.

Each contender runs alone, in a process of its own, on the same model, dtype and texts. LoRA has
rank 8, on every linear layer. A figure is the median of the rounds after the warm-up.
"""

import importlib.util
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from mlxcluster.arrays import DTYPES
from mlxcluster.doctor.child import Child
from mlxcluster.doctor.harness import Harness, metrics, reward, texts

WARM_UP = 2
GROUP_SIZE, BATCH_SIZE, CROWD = 8, 8, 16
LR = 1e-7  # Too small to change the completions' lengths.


@dataclass(frozen=True)
class Work:
    rounds: int = 8
    prompts_per_step: int = 1
    prompt_characters: int = 160  # A random model has a token for each.
    max_tokens: int = 64


class Figure(NamedTuple):
    rate: float
    peak_bytes: int | None = None


class Race(NamedTuple):
    work: str
    unit: str
    ours: Callable[[], Figure]
    peer: str
    theirs: Callable[[], Figure]
    packages: Sequence[str] = ()  # That the peer needs, beyond our own.

    def missing(self) -> list[str]:
        return [name for name in self.packages if not importlib.util.find_spec(name)]


class Speed:
    def __init__(self, harness: Harness, model: Callable[[], str], dtype: str, work: Work) -> None:
        self._harness, self._model, self._dtype, self._work = harness, model, dtype, work

    def races(self) -> list[Race]:
        return [self.grpo(), self.sft(), self.serving(1), self.serving(CROWD)]

    def grpo(self, *, checkpointing: bool = False) -> Race:
        work, count = self._work, self._work.prompts_per_step
        batches = self._batches(count)
        chats = [[{"role": "user", "content": text}] for batch in batches for text in batch]

        def ours() -> Figure:
            sizes = {"prompts_per_step": count, "group_size": GROUP_SIZE}
            rows = [{"prompt": chat} for chat in chats]
            return self._train(rows, algo="grpo", max_tokens=work.max_tokens, **sizes)

        def trl() -> Figure:
            options = {
                "per_device_train_batch_size": count * GROUP_SIZE,
                "num_generations": GROUP_SIZE,
                "max_completion_length": work.max_tokens,
                "max_steps": work.rounds,
                "learning_rate": LR,
                "gradient_checkpointing": checkpointing,
                "output_dir": str(self._harness.new_folder()),
            }
            return _steps(self._peer("grpo", chats, f"{reward.__module__}:reward", options))

        def sampling() -> Figure:
            groups = [batch * GROUP_SIZE for batch in batches]
            return _steps(self._peer("generate", groups, work.max_tokens, 1.0))

        name = f"GRPO, {count} x {GROUP_SIZE} completions"
        if self._harness.backend == "mlx":  # mlx-lm has no GRPO.
            return Race(name, "steps/s", ours, "mlx-lm, sampling alone", sampling)
        peer = "TRL with checkpointing" if checkpointing else "TRL"
        return Race(name, "steps/s", ours, peer, trl, ("trl", "peft"))

    def sft(self) -> Race:
        prompts = [text for batch in self._batches(BATCH_SIZE) for text in batch]
        answers = texts(len(prompts), self._work.max_tokens, "answers")
        rows = [{"prompt": a, "completion": b} for a, b in zip(prompts, answers, strict=True)]
        is_mlx = self._harness.backend == "mlx"
        return Race(
            f"SFT, {BATCH_SIZE} examples",
            "steps/s",
            lambda: self._train(rows, algo="sft", batch_size=BATCH_SIZE),
            "mlx-lm" if is_mlx else "transformers with PEFT",
            lambda: _steps(self._peer("sft", rows, BATCH_SIZE, LR)),
            () if is_mlx else ("peft",),
        )

    def serving(self, clients: int) -> Race:
        batches, max_tokens = self._batches(clients)[: WARM_UP + 3], self._work.max_tokens

        def ours() -> Figure:
            server, rounds = self._harness.serve(model=self._model(), dtype=self._dtype), []
            for prompts in batches:
                began = time.perf_counter()
                replies = server.complete(prompts, max_tokens)
                tokens = sum(reply["usage"]["completion_tokens"] for reply in replies)
                rounds.append({"tokens": tokens, "step_seconds": time.perf_counter() - began})
            return _tokens(rounds)

        def theirs() -> Figure:
            return _tokens(self._peer("generate", batches, max_tokens, 0.0).result().value)

        library = "mlx-lm" if self._harness.backend == "mlx" else "transformers"
        return Race(f"Serving, {clients} at once", "tokens/s", ours, f"{library}, no HTTP", theirs)

    def _batches(self, size: int) -> list[list[str]]:
        """No text repeats, so no cache helps."""
        return [texts(size, self._work.prompt_characters, str(i)) for i in range(self._work.rounds)]

    def _train(self, rows: Sequence[Mapping[str, Any]], **settings: Any) -> Figure:
        settings |= {"model": self._model(), "dtype": self._dtype, "steps": self._work.rounds}
        child, run = self._harness.train(rows, peak=True, lr=LR, **settings)
        peak_bytes = child.result().peak_bytes
        return Figure(1 / _median_seconds(metrics(run)), peak_bytes)

    def _peer(self, name: str, *arguments: Any) -> Child:
        harness = self._harness
        function = f"mlxcluster.backends.{harness.backend}.peer:{name}"
        setting = self._model(), harness.device, DTYPES[self._dtype]
        return harness.start(function, *setting, *arguments, peak=True)


def _median_seconds(rounds: Sequence[Mapping[str, float]]) -> float:
    return statistics.median(x["step_seconds"] for x in rounds[WARM_UP:])


def _steps(peer: Child) -> Figure:
    rounds, peak_bytes = peer.result()
    return Figure(1 / _median_seconds(rounds), peak_bytes)


def _tokens(rounds: Sequence[Mapping[str, float]]) -> Figure:
    return Figure(statistics.median(x["tokens"] / x["step_seconds"] for x in rounds[WARM_UP:]))
