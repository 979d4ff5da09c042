"""Every check of CUDA in one go, in under 8 minutes and with no network.

    python scripts/bench/gpu.py [--device cuda:1] > gpu.md

It is `mlxcluster doctor --report` with NCCL's set-up, CUDA graphs and torch's int4 product added,
and with a larger GRPO step beside TRL's. The target there is 3 times its steps a second, in half
its memory. With two GPUs, the check on two ranks goes over NCCL too.

To try the script without a GPU: MLXCLUSTER_AS_GPU=1 python scripts/bench/gpu.py --device cpu
"""

import argparse
import functools
import os
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT))  # A checkout need not be installed.

from mlxcluster.doctor.child import CheckFailed  # noqa: E402
from mlxcluster.doctor.harness import open_harness  # noqa: E402
from mlxcluster.doctor.random_model import TINY  # noqa: E402
from mlxcluster.doctor.report import Report  # noqa: E402
from mlxcluster.doctor.speed import Work  # noqa: E402

ON_A_GPU = Work(prompts_per_step=4)
ON_A_CPU = Work(rounds=3, prompt_characters=32, max_tokens=8)


def communicator(device: str) -> str:
    """One rank, since NCCL refuses two on a GPU. It still sets up through our store."""
    import torch

    from mlxcluster.backends.torch.communicator import TorchCommunicator, offer

    store: dict[str, bytes] = {}
    ours = TorchCommunicator(
        offer(device), (0, 1), "127.0.0.1", device, (store.__setitem__, store.__getitem__)
    )
    ours.start()
    x = torch.arange(1024.0, device=ours.xp.device)
    results = [ours.all_reduce(x.clone(), "sum"), ours.broadcast(x.clone(), 0), *ours.all_gather(x)]
    time.sleep(2)  # NCCL's watchdog and monitor wake up each second.
    ours.abort()
    if not all(torch.equal(x, y) for y in results):
        raise CheckFailed("a collective of one rank changed its input")
    return f"{ours.name} starts, reduces, broadcasts, gathers and aborts"


def int4_product(device: str) -> str:
    """In the shape of Qwen2.5-0.5B's MLP."""
    import numpy as np
    import torch

    from mlxcluster.arrays import load_backend
    from mlxcluster.backends.torch.device_weight import DeviceWeight
    from mlxcluster.lm.quantization import dequantize, quantize

    xp, random = load_backend("torch", device), np.random.default_rng(0)
    packed = quantize(random.standard_normal((4864, 896), np.float32), 4, 64)
    weight = DeviceWeight.of(packed, xp)
    x = xp.astype(xp.asarray(random.standard_normal((8, 896))), "bfloat16")
    expected = xp.to_host(x).astype(float) @ dequantize(packed).astype(float).T
    found = xp.to_host(weight.multiply(x)).astype(float)
    error = np.linalg.norm(found - expected) / np.linalg.norm(expected)
    is_fused = weight._suits_int4(x)
    text = f"{'fused' if is_fused else 'unpacked'}, and {error:.0e} from float64"
    should_fuse = xp.device != "cpu" and torch.cuda.get_device_capability(device) >= (8, 0)
    if not error < 0.01 or is_fused != should_fuse:
        raise CheckFailed(text)
    return text


def graphs(device: str, model: str) -> str:
    """Decoding goes on without a graph if none can be recorded, so no other check would tell."""
    import torch

    from mlxcluster.arrays import load_backend
    from mlxcluster.arrays.random import Stream
    from mlxcluster.lm import Sampling, find_model, load_predictor

    xp, recorded = load_backend("torch", device), []
    predictor, capture = load_predictor(find_model(model), xp, "bfloat16"), xp.capture

    def noted(*arguments: object) -> object:
        replay = capture(*arguments)
        recorded.append(replay is not None)
        return replay

    xp.capture, reserved = noted, []
    for _ in range(8):
        predictor.sample([[1, 2, 3]], [[Stream(row) for row in range(4)]], Sampling(8, frozenset()))
        reserved.append(torch.cuda.memory_reserved(xp.device) if xp.device != "cpu" else 0)
    if not (recorded and all(recorded)):
        raise CheckFailed("no graph was recorded")
    if grown := reserved[-1] - reserved[3]:
        raise CheckFailed(f"four more graphs took {grown} more bytes")
    return "a decoding step is recorded and replayed, and later graphs reuse its memory"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--seconds", type=float, default=450, help="the limit on all checks")
    args = parser.parse_args()
    path = [str(ROOT), str(Path(__file__).resolve().parent), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, path))

    with open_harness("torch", args.device, args.seconds / 4, args.seconds) as harness:

        def call(function: str, *arguments: str) -> str:
            return harness.start(f"gpu:{function}", *arguments).result().value

        report = Report(harness, lambda name, text: print(f"{name}: {text}", file=sys.stderr))
        if device := report.find_device():
            speed = report.speed_of(device, ON_A_CPU if device.name == "cpu" else ON_A_GPU)
            grpo = speed.grpo()
            ours = functools.cache(grpo.ours)
            report.race(x._replace(ours=ours) for x in (grpo, speed.grpo(checkpointing=True)))
            report.check("Communicator", lambda: call("communicator", device.name))
            report.check("int4 product", lambda: call("int4_product", device.name))
            report.check("Graphs", lambda: call("graphs", device.name, harness.random_model(TINY)))
            report.check_results(device)
    print(report.markdown())
    sys.exit(bool(report.failures))


if __name__ == "__main__":
    main()
