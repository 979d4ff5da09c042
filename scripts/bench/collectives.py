"""All-reduce: mlxcluster's sockets beside gloo and MLX's ring, in the same processes.

    python scripts/bench/collectives.py                  # loopback, 2 and 4 ranks, and memory
    sudo python scripts/bench/collectives.py --shaped    # two namespaces, joined at 1 Gbit/s

Each rank has one thread and a float32 vector. The contenders take turns in short batches, so
that the machine's moods hit them alike, and a figure is the median batch on its slowest rank.
Ours is given a torch tensor, as gloo is. gloo works in place; ours and MLX make a new array.
On one Linux machine ours passes large payloads through shared memory, so it is also run without.
"""

import argparse
import contextlib
import json
import os
import secrets
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

KIB, MIB = 1 << 10, 1 << 20
SIZES = {"4 KiB": 4 * KIB, "1 MiB": MIB, "16 MiB": 16 * MIB, "128 MiB": 128 * MIB}
BATCHES, BATCH_S = 9, 0.1
LINK_BITS = 1e9


def time_all(sizes: dict[str, int], shaped: bool) -> None:
    import mlx.core as mx
    import torch
    import torch.distributed as gloo

    from mlxcluster import Group
    from mlxcluster.cluster.launch.rank_env import read_rank_env
    from mlxcluster.cluster.placement import LinkSettings, Placement
    from mlxcluster.cluster.rendezvous.join import join
    from mlxcluster.transport import shared_memory

    def group_with(encrypt: bool) -> Group:
        settings = LinkSettings(transport="socket", encrypt=encrypt)
        return join(read_rank_env(), settings, Placement("torch", "cpu"))

    plain, sealed = group_with(False), group_with(True)
    shared_memory.FOLDER = Path(os.devnull)
    tcp = group_with(False)
    plain.barrier()
    gloo.init_process_group("gloo")
    os.environ["MLX_RANK"] = str(plain.rank)
    mx.distributed.init(strict=True, backend="ring")

    def batch(work: Callable[[], object], calls: int) -> float:
        plain.barrier()
        began = time.perf_counter()
        for _ in range(calls):
            work()
        return plain.all_reduce((time.perf_counter() - began) / calls, op="max")

    def measure(size: int) -> dict[str, float]:
        x, in_place, y = torch.ones(size // 4), torch.zeros(size // 4), mx.ones(size // 4)
        assert plain.all_reduce(x).min() == sealed.all_reduce(x).max() == plain.size
        contenders = {
            "gloo": lambda: gloo.all_reduce(in_place),
            "MLX ring": lambda: mx.eval(mx.distributed.all_sum(y)),
            "ours": lambda: plain.all_reduce(x),
            "TCP only": lambda: tcp.all_reduce(x),
            "encrypted": lambda: sealed.all_reduce(x),
        }
        calls = {name: int(BATCH_S / batch(work, 2)) + 1 for name, work in contenders.items()}
        rounds = [
            {name: batch(work, calls[name]) for name, work in contenders.items()}
            for _ in range(3 if shaped else BATCHES)
        ]
        return {name: statistics.median(times[name] for times in rounds) for name in contenders}

    for label, size in sizes.items():
        s = measure(size)
        best = min(s["gloo"], s["MLX ring"])
        speedups = best / s["ours"], best / s["TCP only"], s["gloo"] / s["encrypted"]
        ratios = " ".join(f"{speedup:9.2f}x" for speedup in speedups)
        if shaped:
            ratios += f"  {8 * size / s['encrypted'] / LINK_BITS:.1%} of the link, encrypted"
        if plain.rank == 0:
            print(f"{label:>8}", *(f"{t * 1e3:10.3f}" for t in s.values()), ratios, flush=True)
    for group in (plain, sealed, tcp):
        group.close()


def measure_memory() -> None:
    import mlxcluster
    from mlxcluster.arrays import attach
    from mlxcluster.arrays.hardware import Cpu

    peak_bytes = Cpu().peak_bytes
    with mlxcluster.init(backend=("mlx", "torch")[int(os.environ["RANK"])], encrypt=True) as group:
        xp = attach(group.backend, "cpu")
        host, as_array = xp.staging(256 * MIB, "float32")
        host[:] = 1
        before = peak_bytes()
        xp.eval(total := group.all_reduce(as_array()))
        extra = (peak_bytes() - before) / (1024 * MIB)
        assert total[-1] == 2
        print(f"1 GiB on {group.backend}: {extra:.3f} copies of extra memory, the result included")


def start(role: str, hosts: list[str], prefixes: list[list[str]]) -> None:
    def free_port() -> int:
        with socket.create_server(("127.0.0.1", 0)) as holder:
            return holder.getsockname()[1]

    with tempfile.TemporaryDirectory() as folder:
        ring = Path(folder, "ring.json")
        ring.write_text(json.dumps([[f"{host}:{free_port()}"] for host in hosts]))
        shared = {
            "WORLD_SIZE": len(hosts),
            "MASTER_ADDR": hosts[0],
            "MASTER_PORT": free_port(),
            "MLXCLUSTER_TOKEN": secrets.token_hex(16),
            "MLX_HOSTFILE": ring,
            "GLOO_SOCKET_IFNAME": "wire" if role == "shaped" else socket.if_indextoname(1),
            "OMP_NUM_THREADS": 1,
            "OPENBLAS_NUM_THREADS": 1,
        }
        ranks = [
            subprocess.Popen(
                [*prefix, sys.executable, __file__, "--role", role],
                env=os.environ | {k: str(v) for k, v in (shared | {"RANK": rank}).items()},
            )
            for rank, prefix in enumerate(prefixes)
        ]
        try:
            if any(rank.wait(1200) for rank in ranks):
                sys.exit("A rank failed.")
        finally:
            for rank in ranks:
                rank.kill()


@contextlib.contextmanager
def shaped_link(rate: str = "1gbit", burst: str = "256kb") -> Iterator[list[list[str]]]:
    def run(command: str) -> None:
        subprocess.run(command.split(), check=True)

    names = [f"mlxcluster-bench-{os.getpid()}-{i}" for i in range(2)]
    with contextlib.ExitStack() as stack:
        for name in names:
            run(f"ip netns add {name}")
            stack.callback(run, f"ip netns delete {name}")
        run(f"ip link add wire netns {names[0]} type veth peer name wire netns {names[1]}")
        for i, name in enumerate(names):
            run(f"ip -n {name} address add 10.0.0.{i + 1}/24 dev wire")
            for device in ("lo", "wire"):
                run(f"ip -n {name} link set {device} up")
            run(f"tc -n {name} qdisc add dev wire root tbf rate {rate} burst {burst} latency 20ms")
        yield [["ip", "netns", "exec", name] for name in names]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--shaped", action="store_true", help="Linux only, as root")
    parser.add_argument("--role", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.role == "memory":
        return measure_memory()
    if args.role:
        return time_all(SIZES, args.role == "shaped")

    def heading(title: str) -> None:
        names = "".join(
            f"{name:>11}" for name in ("gloo", "MLX ring", "ours", "TCP only", "encrypted")
        )
        print(f"\n{title}, ms\n{'':8}{names}  best/ours   best/TCP gloo/encr.", flush=True)

    if args.shaped:
        heading("2 ranks at 1 Gbit/s")
        with shaped_link() as prefixes:
            return start("shaped", ["10.0.0.1", "10.0.0.2"], prefixes)
    for size in args.ranks:
        heading(f"{size} ranks on loopback")
        start("loopback", ["127.0.0.1"] * size, [[]] * size)
    print(flush=True)
    return start("memory", ["127.0.0.1"] * 2, [[]] * 2)


if __name__ == "__main__":
    main()
