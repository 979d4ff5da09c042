"""How well lenet learns MNIST with default settings, on a mixed fleet, by algorithm.

    python scripts/bench/mnist.py FOLDER

The folder holds IDX files. Other flags go to `mlxcluster train`. The figure is the held-out
accuracy after the last step, not the best one seen. Exits with 1 if a run is below the target.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TARGET = 0.97


def final_validation(flags: list[str]) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "mlxcluster", "train", "--out", f"{folder}/run", *flags]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        lines = Path(folder, "run/metrics.jsonl").read_text("utf-8").splitlines()
    return [line for line in map(json.loads, lines) if "val_accuracy" in line][-1]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("data")
    parser.add_argument("--algos", default="dp,edp,diloco")
    parser.add_argument("--seeds", default="0")
    parser.add_argument("--local", default="mlx,torch,mlx")
    args, others = parser.parse_known_args()
    flags = ["--model", "lenet", "--data", args.data, "--local", args.local, *others]

    lowest = 1.0
    print("algorithm  seed  steps  val_accuracy  seconds")
    for algo in args.algos.split(","):
        for seed in args.seeds.split(","):
            began = time.perf_counter()
            line = final_validation(["--algo", algo, "--seed", seed, *flags])
            seconds, lowest = time.perf_counter() - began, min(lowest, line["val_accuracy"])
            cells = f"{line['step']:6} {line['val_accuracy']:13.4f} {seconds:8.0f}"
            print(f"{algo:10} {seed:>4} {cells}", flush=True)
    return int(lowest < TARGET)


if __name__ == "__main__":
    sys.exit(main())
