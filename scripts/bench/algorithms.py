"""The training algorithms: their results, speed, memory and traffic.

    python scripts/bench/algorithms.py --data TEXT_FILE --only equal ddp memory straggler
    sudo python scripts/bench/algorithms.py --data TEXT_FILE --only wifi

equal      Each synchronous algorithm on three mixed ranks, against one process.
ddp        `dp` against torch's DistributedDataParallel, in turns, on the same torch modules.
memory     What a rank holds under `fsdp`, and its peak, from loading to saving.
straggler  Two ranks, of which one is stopped for three quarters of the time.
wifi       `diloco` against `dp` on two network namespaces, joined at 50 Mbit/s.

Linux only. Every rank has one thread, and the timed ones a core each.
"""

import argparse
import contextlib
import itertools
import json
import math
import os
import secrets
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from collectives import shaped_link

Line = dict[str, Any]
TRAIN = "train --algo pretrain --dtype fp32 --device cpu --checkpoint-steps 0"
SYNCHRONOUS = [
    "dp",
    *(f"fsdp --fsdp-stage {n}" for n in range(4)),
    "syncps",
    "mp",
    "pipeline",
    "ep",
]
# GPT-2's 12 blocks of width 768, with gpt2-tiny's vocabulary.
LARGE = {"n_embd": 768, "n_layer": 12, "n_head": 12}
DUTY_PERIOD_S, SLOWDOWN = 0.02, 4
TURNS, STEPS_A_TURN = 5, 22


class Bench:
    def __init__(self, data: Path, folder: Path) -> None:
        self._data, self._folder, self._runs = data, folder, itertools.count()

    def train(self, flags: str, backends: Sequence[str], role: str = "train", **how: Any) -> Path:
        out = self._folder / str(next(self._runs))
        words = [*f"{TRAIN} {flags}".split(), "--data", str(self._data), "--out", str(out)]
        start(role, words, backends, **how)
        return out

    def equal(self) -> None:
        from safetensors.numpy import load_file

        print("\n10 steps on mlx,torch,mlx against one torch process: the largest difference")
        print(f"{'':22}{'SGD loss':>12}{'weights':>12}{'AdamW loss':>12}{'weights':>12}")
        references: dict[str, Path] = {}
        for way in SYNCHRONOUS:
            model, gaps = "moe-tiny" if way == "ep" else "gpt2-tiny", []
            for optimizer in ("sgd", "adamw"):
                flags = f"--model {model} --optimizer {optimizer} --adam-eps 1e-6 --steps 10 "
                flags += "--batch-size 7 --seq-len 32 --val-examples 0 --warmup-steps 0"
                alone = references[flags] = references.get(flags) or self.train(flags, ["torch"])
                fleet = self.train(f"{flags} --parallel {way}", ["mlx", "torch", "mlx"])
                pairs = zip(steps_of(alone), steps_of(fleet), strict=True)
                gaps.append(max(abs(a["loss"] - b["loss"]) for a, b in pairs))
                a, b = (load_file(run / "latest/model.safetensors") for run in (alone, fleet))
                gaps.append(max(abs(a[name] - b[name]).max() for name in a))
            print(f"{way:22}" + "".join(f"{gap:12.1e}" for gap in gaps), flush=True)

    def ddp(self) -> None:
        print("\nSteps a second on two torch ranks, with AdamW and clipping")
        print(f"{'':22}{'DDP':>10}{'ours':>10}{'ratio':>10}", flush=True)
        start("ddp", [str(self._folder)], ["torch"] * 2, pinned=True)

    def memory(self) -> None:
        print("\n85M weights with AdamW, on the fullest torch rank, in MB")
        print(f"{'':22}{'state':>10}{'':8}{'peak':>10}{'':8}{'above the imports':>18}")
        flags, first = "--steps 2 --batch-size 4 --seq-len 32 --val-examples 0", None
        for stage, size in ((0, 1), (1, 4), (2, 4), (3, 4)):
            out = self.train(
                f"{flags} --parallel fsdp --fsdp-stage {stage}", ["torch"] * size, "memory"
            )
            found = [json.loads(file.read_text()) for file in out.glob("memory-*.json")]
            most = [max(column) / 1e6 for column in zip(*found, strict=True)]
            first, name = first or most, f"stage {stage}, 4 ranks" if stage else "one process"
            cells = (f"{x:10.0f}{x / whole:8.1%}" for x, whole in zip(most, first, strict=True))
            print(f"{name:22}{''.join(cells)}", flush=True)

    def straggler(self) -> None:
        print(f"\nExamples a second on two torch ranks, with one slowed {SLOWDOWN} times")
        runs = {
            "even, neither slowed": ("--no-balance", 15, False),
            "even": ("--no-balance", 15, True),
            "dp, balanced": ("", 50, True),
            "edp": ("--parallel edp", 50, True),
        }
        rates = {}
        for name, (way, steps, is_slowed) in runs.items():
            flags = f"{way} --steps {steps} --batch-size 32 --val-examples 0 --val-steps 0"
            out = self.train(flags, ["torch"] * 2, pinned=True, slowed=is_slowed)
            rates[name] = 32 / statistics.fmean(line["step_seconds"] for line in steps_of(out))
        for name, rate in rates.items():
            print(f"{name:22}{rate:10.1f}{rate / rates['even']:10.2f}x", flush=True)

    def wifi(self) -> None:
        print(
            "\ngpt2-tiny on two torch ranks at 50 Mbit/s, until the held-out loss that dp reaches"
        )
        print(f"{'':22}{'loss':>10}{'steps':>10}{'seconds':>10}{'MB sent':>10}")
        flags, target, costs = "--batch-size 8 --seq-len 64 --val-steps 50", math.inf, []
        for way in ("dp --steps 250", "diloco --compress int8 --steps 500"):
            with shaped_link("50mbit", burst="16kb") as prefixes:
                how = {"prefixes": prefixes, "address": "10.0.0.1", "pinned": True}
                out = self.train(f"{flags} --parallel {way}", ["torch"] * 2, **how)
            losses = {x["step"]: x["val_loss"] for x in lines_of(out) if "val_loss" in x}
            target = target if costs else min(losses.values())
            if not (step := next((step for step in losses if losses[step] <= target), None)):
                sys.exit(f"diloco reached {min(losses.values()):.3f}, and dp {target:.3f}.")
            taken = steps_of(out)[:step]
            costs.append([sum(x[key] for x in taken) for key in ("step_seconds", "bytes_sent")])
            seconds, sent = costs[-1]
            cells = f"{losses[step]:10.3f}{step:10}{seconds:10.1f}{sent / 1e6:10.1f}"
            print(f"{way.partition(' --steps')[0]:22}{cells}", flush=True)
        sooner, fewer = (dp / diloco for dp, diloco in zip(*costs, strict=True))
        print(f"diloco is there {sooner:.1f} times sooner, on {fewer:.0f} times fewer bytes")


def lines_of(run: Path) -> list[Line]:
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def steps_of(run: Path) -> list[Line]:
    return [line for line in lines_of(run) if "loss" in line]


def start(
    role: str,
    words: Sequence[str],
    backends: Sequence[str],
    *,
    prefixes: Sequence[Sequence[str]] = (),
    address: str = "127.0.0.1",
    pinned: bool = False,
    slowed: bool = False,
) -> None:
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
    shared = {
        "WORLD_SIZE": len(backends),
        "MASTER_ADDR": address,
        "MASTER_PORT": port,
        "MLXCLUSTER_TOKEN": secrets.token_hex(16),
        "GLOO_SOCKET_IFNAME": socket.if_indextoname(1),
        "OMP_NUM_THREADS": 1,
        "OPENBLAS_NUM_THREADS": 1,
    }
    cores, ranks = sorted(os.sched_getaffinity(0)), []
    with contextlib.ExitStack() as stack:
        for rank, backend in enumerate(backends):
            own = shared | {"RANK": rank, "MLXCLUSTER_BACKEND": backend}
            prefix = [*(prefixes[rank] if prefixes else ())]
            prefix += ["taskset", "-c", str(cores[rank])] if pinned else []
            process = subprocess.Popen(
                [*prefix, sys.executable, __file__, "--role", role, *words],
                env=os.environ | {key: str(value) for key, value in own.items()},
                stdout=None if role == "ddp" else subprocess.DEVNULL,
            )
            ranks.append(process)
            stack.callback(process.kill)
        if slowed:
            stack.enter_context(slowing(ranks[-1], Path(words[-1])))
        if any(process.wait(1200) for process in ranks):
            sys.exit("A rank failed.")


@contextlib.contextmanager
def slowing(process: subprocess.Popen[bytes], out: Path) -> Iterator[None]:
    """All of it, as on a slower machine, once its imports are done and the run has a folder."""
    is_over = threading.Event()

    def stop_and_go() -> None:
        while not is_over.wait(DUTY_PERIOD_S / SLOWDOWN):
            if out.exists():
                process.send_signal(signal.SIGSTOP)
                time.sleep(DUTY_PERIOD_S * (1 - 1 / SLOWDOWN))
                process.send_signal(signal.SIGCONT)

    (thread := threading.Thread(target=stop_and_go)).start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()


def train(words: list[str]) -> None:
    from mlxcluster.cli.main import main

    if code := main(words):
        sys.exit(code)


def train_and_weigh(words: list[str]) -> None:
    """The state is what a rank holds when it updates: weights, gradients and moments."""
    from mlxcluster.algorithms import Algorithm
    from mlxcluster.arrays import load_backend, pytree
    from mlxcluster.arrays.hardware import Cpu
    from mlxcluster.models.language import BUILT_IN

    peak_bytes = Cpu().peak_bytes

    def weighing(algorithm: Algorithm, state: Any, grads: Any, mine: Any, lr: float) -> Any:
        arrays = pytree.flatten([state.params, state.moments, state.copies, grads, mine.grads])
        storages = (x.untyped_storage() for x in arrays.values())
        held.append(sum({each.data_ptr(): each.nbytes() for each in storages}.values()))
        return update(algorithm, state, grads, mine, lr)

    load_backend("torch", "cpu")
    BUILT_IN["gpt2-tiny"] |= LARGE
    idle, held, update, Algorithm.update = peak_bytes(), [], Algorithm.update, weighing
    train(words)
    figures = json.dumps([max(held), peak_bytes(), peak_bytes() - idle])
    Path(words[-1], f"memory-{os.environ['RANK']}.json").write_text(figures)


def race_ddp(words: list[str]) -> None:
    """A step's time is from one call of the loss to the next, so it has all of each loop in it."""
    import copy

    import torch
    import torch.distributed
    from torch import nn
    from transformers import GPT2Config, GPT2LMHeadModel

    import mlxcluster
    from mlxcluster.models.language import BUILT_IN

    class Gpt(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            sizes = {"vocab_size": 257, "n_positions": 128, "bos_token_id": 0, "eos_token_id": 0}
            fast = {"activation_function": "gelu_pytorch_tanh", "use_cache": False}
            self.inner = GPT2LMHeadModel(GPT2Config(**BUILT_IN["gpt2-tiny"], **sizes, **fast))

        def forward(self, tokens: torch.Tensor) -> torch.Tensor:
            return self.inner(tokens).logits

    def loss(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        times.append(time.perf_counter())
        return nn.functional.cross_entropy(logits.flatten(0, -2), targets.flatten())

    def theirs(model: nn.Module, data: Sequence[torch.Tensor], batch_size: int) -> None:
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-3, weight_decay=0, fused=True)
        for _ in range(STEPS_A_TURN):
            rows = torch.randint(len(data[0]), (batch_size // 2,))
            optimizer.zero_grad()
            loss(model(data[0][rows]), data[1][rows]).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()

    def ours(model: nn.Module, data: Sequence[torch.Tensor], batch_size: int) -> None:
        out = Path(words[0], f"fit-{next(runs)}")
        with contextlib.redirect_stdout(None):
            mlxcluster.fit(model, loss, data, batch_size=batch_size, steps=STEPS_A_TURN, out=out)

    def rate(loop: Callable[..., None], model: nn.Module, *work: Any) -> float:
        times.clear()
        loop(copy.deepcopy(model), *work)
        return (len(times) - 3) / (times[-1] - times[2])

    rank, times, runs = mlxcluster.init(backend="torch").rank, list[float](), itertools.count()
    torch.distributed.init_process_group("gloo")
    torch.manual_seed(0)
    tokens = torch.randint(256, (4096, 129))
    widths = itertools.pairwise([784, 1024, 1024, 1024])
    mlp = [layer for pair in widths for layer in (nn.Linear(*pair), nn.ReLU())]
    images = torch.randn(8192, 784), torch.randint(10, (8192,))
    for name, work in {
        "gpt2-tiny, 16 x 128": (Gpt(), (tokens[:, :-1], tokens[:, 1:]), 16),
        "3M-weight MLP, 256": (nn.Sequential(*mlp, nn.Linear(1024, 10)), images, 256),
    }.items():
        turns = [(rate(theirs, *work), rate(ours, *work)) for _ in range(TURNS)]
        ddp, dp = map(statistics.median, zip(*turns, strict=True))
        if rank == 0:
            print(f"{name:22}{ddp:10.2f}{dp:10.2f}{dp / ddp:9.2f}x", flush=True)
    torch.distributed.destroy_process_group()


def main() -> None:
    if sys.argv[1:2] == ["--role"]:
        return {"train": train, "memory": train_and_weigh, "ddp": race_ddp}[sys.argv[2]](
            sys.argv[3:]
        )
    parts = ["equal", "ddp", "memory", "straggler", "wifi"]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True, help="a text of 1 MB or more")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(args.data.resolve(), Path(folder))
        for part in args.only:
            getattr(bench, part)()
    return None


if __name__ == "__main__":
    main()
