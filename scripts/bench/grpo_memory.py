"""Whether GRPO's memory stays flat over a long run, and how it grows with the work.

    python scripts/bench/grpo_memory.py --backend mlx

The model is the tests' tiny Llama, so run this from a checkout. Figures are the process's resident
megabytes. Growth is what a run's peak adds to that of the smallest possible run, and is taken with
a larger model.
"""

import argparse
import random
import sys
import tempfile
import time
from pathlib import Path

import grpo_runs as runs
import psutil

STEPS = 200
USUAL = {"rows": 1000, "prompt_tokens": 100, "group_size": 8}
SMALLEST = {"rows": 1, "prompt_tokens": 1, "group_size": 2, "max_tokens": 1}
# The last shows whether memory rises with the square of the prompt's length, as attention could.
GROWTH = [("rows", 10), ("group_size", 10), ("prompt_tokens", 10), ("prompt_tokens", 20)]
# So that activations dwarf the brief peak of loading, which even the smallest run has.
LARGER = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 8}


def build_model(top: Path, **sizes: int) -> None:
    """In a process of its own, since a child's peak is never less than its parent's. It is saved in
    bfloat16 as published models are, so the CPU kernels take it."""
    code = "import pathlib; from tests.support.tiny_models import build; "
    code += f"build('llama', pathlib.Path({str(top / 'model')!r}), 'bfloat16', **{sizes})"
    runs.Child([sys.executable, "-c", code], {"PYTHONPATH": Path(__file__).parents[2]}).wait()


def start(top: Path, backend: str, name: str, steps: int, **sizes: int) -> runs.Child:
    """The tiny model has a token for each byte. Lengths vary, since new shapes fill caches."""
    longest, draw = sizes["prompt_tokens"], random.Random(0).randint
    prompts = [f"{row:06d}".ljust(draw(longest // 2, longest), "x") for row in range(sizes["rows"])]
    flags = {"data": runs.write_prompts(top / f"{name}.jsonl", prompts), "out": top / name}
    flags |= {"model": top / "model", "backend": backend, "group_size": sizes["group_size"]}
    flags |= {"max_tokens": sizes.get("max_tokens", runs.MAX_TOKENS)}
    return runs.Child(runs.train(steps=steps, max_prompt_tokens=3000, **flags, **runs.STEADY))


def over_time(top: Path, backend: str) -> None:
    child, by_step = start(top, backend, "long", STEPS + 10, **USUAL), {}
    process, journal = psutil.Process(child.process.pid), top / "long/metrics.jsonl"
    while max(by_step, default=0) < STEPS and process.status() != psutil.STATUS_ZOMBIE:
        done = len(runs.metrics(journal.parent)) if journal.exists() else 0
        by_step[done] = max(by_step.get(done, 0), process.memory_info().rss / 1e6)
        time.sleep(0.02)
    child.wait()
    for last in (20, 50, 100, 150, STEPS):
        peak = max((x for step, x in by_step.items() if last - 20 < step <= last), default=0)
        print(f"steps {last - 19:3} to {last:3}: {peak:6.1f} MB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--backend", default="torch")
    backend = parser.parse_args().backend

    with tempfile.TemporaryDirectory() as folder:
        top = Path(folder)
        build_model(top)
        over_time(top, backend)
        build_model(top, **LARGER, max_position_embeddings=4096)
        floor = start(top, backend, "floor", 1, **SMALLEST).wait()
        usual = start(top, backend, "usual", 3, **USUAL).wait() - floor
        print(f"smallest run {1000 * floor:.0f} MB; {USUAL} adds {1000 * usual:.0f} MB")
        for name, times in GROWTH:
            sizes = USUAL | {name: times * USUAL[name]}
            added = start(top, backend, f"{name}-{times}", 3, **sizes).wait() - floor
            ratio = f"adds {1000 * added:.0f} MB, {added / usual:.1f}x"
            print(f"{times} times the {name}: {ratio}", flush=True)


if __name__ == "__main__":
    main()
