"""Serving: against mlx_lm.server, split over two ranks, and under a crowd.

    python scripts/bench/serve.py [--only peer split crowd] [--also CHECKOUT]

Every server gets the same float32 copy of the model, the same greedy requests and all cores, and
mlx_lm.server gets the same OpenBLAS as ours. Servers that are compared take turns, round by round.
"""

import argparse
import contextlib
import itertools
import json
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import openai
import psutil

from mlxcluster.lm import ModelSettings

OURS = [sys.executable, "-m", "mlxcluster", "serve", "--dtype", "fp32"]
PEER = [
    sys.executable,
    "-c",
    "import mlxcluster.backends.mlx.setup, mlx_lm.server; mlx_lm.server.main()",
]
STARTUP_S, MB = 180, 1e6
_WHO = ["a lighthouse keeper", "two rival bakers", "an old robot", "a lost kitten", "a judge"]
_WHERE = ["on Mars", "in a flood", "at sea", "in 1850", "on a train", "in a desert", "at night"]
_HOW = ["long", "funny", "sad", "detailed", "strange", "slow", "gentle", "tense"]
PROMPTS = [
    f"Write a {how} story about {who} {where}."
    for how, who, where in zip(*map(itertools.cycle, (_HOW, _WHO)), _WHERE * 40, strict=False)
]


@dataclass
class Server:
    process: psutil.Popen
    url: str
    model: str

    def __post_init__(self) -> None:
        self._client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)

    def get(self, path: str) -> Any:
        with urllib.request.urlopen(self.url + path, timeout=STARTUP_S) as response:
            return json.load(response)

    def chat(self, prompt: str, tokens: int, **options: Any) -> Any:
        messages = [{"role": "user", "content": prompt}]
        return self._client.chat.completions.create(
            model=self.model, messages=messages, max_tokens=tokens, temperature=0, **options
        )

    def rank_bytes(self) -> list[int]:
        return [rank.memory_info().rss for rank in self.process.children() or [self.process]]


@contextlib.contextmanager
def running(command: Sequence[str], model: str) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
    with tempfile.TemporaryFile("w+") as output:
        command = [*command, "--model", model, "--port", str(port)]
        process = psutil.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        try:
            server, deadline = Server(process, f"http://127.0.0.1:{port}", model), time.time()
            while process.poll() is None and time.time() < deadline + STARTUP_S:
                with contextlib.suppress(OSError):
                    server.get("/health")
                    break
                time.sleep(0.2)
            else:
                output.seek(0)
                sys.exit(f"{' '.join(command)} did not start:\n{output.read()}")
            server.chat("Hello", 4)
            yield server
        finally:
            process.terminate()
            process.wait(30)


def race(servers: dict[str, Server], clients: int, rounds: int, tokens: int, skip: int = 0) -> None:
    """Prints each server's speed, prompts included, and its ratio to the first one's."""
    rates: dict[str, list[float]] = {name: [] for name in servers}
    texts: dict[str, list[str]] = {name: [] for name in servers}
    for i, name in itertools.product(range(rounds), servers):
        prompts, began = PROMPTS[skip + i * clients :][:clients], time.perf_counter()
        with ThreadPoolExecutor(clients) as pool:
            replies = list(pool.map(servers[name].chat, prompts, [tokens] * clients))
        written = sum(reply.usage.completion_tokens for reply in replies)
        rates[name].append(written / (time.perf_counter() - began))
        texts[name] += [reply.choices[0].message.content.strip() for reply in replies]
        time.sleep(0.3)  # Until its BLAS threads have stopped spinning.
    first = next(iter(servers))
    for name, own in rates.items():
        ratio = statistics.median(a / b for a, b in zip(own, rates[first], strict=True))
        same = sum(a == b for a, b in zip(texts[name], texts[first], strict=True))
        print(
            f"{clients} at once, {name:18} {statistics.median(own):6.1f} tokens/s  {ratio:.2f}x  "
            f"{same} of {rounds * clients} replies the same",
            flush=True,
        )


def peer(args: argparse.Namespace) -> None:
    commands = {"mlx_lm.server": PEER}
    commands |= {f"ours on {name}": [*OURS, "--backend", name] for name in args.backends}
    for name in args.backends if args.also else ():
        there = ["env", "-C", args.also, "PYTHONPATH=.", *OURS, "--backend", name]
        commands[f"the other on {name}"] = there
    with contextlib.ExitStack() as held:
        servers = {name: held.enter_context(running(c, args.model)) for name, c in commands.items()}
        race(servers, 1, args.rounds, args.tokens)
        race(servers, 8, -(-args.rounds // 2), args.tokens, skip=args.rounds)


def split(args: argparse.Namespace) -> None:
    for name in args.backends:
        with (
            running([*OURS, "--backend", name], args.model) as one,
            running([*OURS, "--local", f"{name},{name}"], args.model) as two,
        ):
            servers = {f"one {name} process": one, f"two {name} ranks": two}
            race(servers, 1, args.rounds, args.tokens)
            [whole], parts = (
                [node["weight_bytes"] for node in server.get("/config")["nodes"]]
                for server in (one, two)
            )
            shares = " and ".join(f"{part / whole:.0%}" for part in parts)
            resident = [[round(n / MB) for n in server.rank_bytes()] for server in (one, two)]
            print(f"weights {shares}; resident MB {resident[0]} and {resident[1]}")
            race(servers, 8, 1, args.tokens, skip=args.rounds)


def crowd(args: argparse.Namespace) -> None:
    """Every fourth client hangs up midway. The cache is small, so that it is full early on."""
    fleet = ",".join((args.backends * 2)[:2])
    flags = ["--local", fleet, "--context", "256", "--cache-tokens", "2048"]
    with running([*OURS, *flags], args.model) as server, ThreadPoolExecutor(32) as pool:
        memory: list[int] = []

        def visit(i: int) -> str:
            with server.chat(PROMPTS[i % len(PROMPTS)], 16, stream=True) as stream:
                *_, last = itertools.islice(stream, 1 + i % 7 if i % 4 == 3 else None)
            memory.append(sum(server.rank_bytes()))
            return "left" if i % 4 == 3 else "ended" if last.choices[0].finish_reason else "broke"

        began = time.perf_counter()
        outcomes = Counter(pool.map(visit, range(args.requests)))
        seconds, each = time.perf_counter() - began, args.requests // 4
        time.sleep(1)
        peaks = [round(max(memory[i * each :][:each]) / MB) for i in range(4)]
        print(f"{fleet}: {dict(outcomes)} in {seconds:.0f} s; then {server.get('/health')}")
        print(f"peak resident MB by quarter {peaks}; last to second {peaks[3] / peaks[1]:.3f}x")


def copy_in_float32(model: str, folder: Path) -> None:
    """mlx_lm.server computes in the dtype of the files."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from mlxcluster.lm.model_config import config_for_both

    AutoModelForCausalLM.from_pretrained(model, dtype="float32").save_pretrained(folder)
    AutoTokenizer.from_pretrained(model).save_pretrained(folder)
    config = folder / "config.json"
    config.write_text(json.dumps(config_for_both(json.loads(config.read_bytes()))))


def main() -> None:
    parts = {part.__name__: part for part in (peer, split, crowd)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--model", default=ModelSettings.model)
    parser.add_argument("--backends", nargs="+", choices=["mlx", "torch"], default=["mlx", "torch"])
    parser.add_argument("--also", help="another checkout of mlxcluster, to race beside the peer")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--requests", type=int, default=200)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        copy_in_float32(args.model, Path(folder))
        args.model = folder
        for name in args.only:
            parts[name](args)


if __name__ == "__main__":
    main()
