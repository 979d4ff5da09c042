"""What large data adds to the time until step 1, and to peak memory. POSIX only.

    python scripts/bench/data.py [--rows 1000000] [--only-reading] [CASE ...]

Each case is run on a small file and on a large one, with `mlxcluster train --algo sft` on a tiny
model. "Reading" is `load_dataset`, timed in a process of its own, and "once read" is the time to
step 1 less that. Peak memory is the largest resident size of any process of the run.
"""

import argparse
import csv
import json
import multiprocessing
import os
import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parents[2]
SMALL = 10_000
TABLES = ("rows.jsonl", "rows.csv", "rows.parquet", "chats.jsonl", "short.csv", "short.parquet")
CASES = (*TABLES, "long-row.jsonl", "unused-floats.parquet")
READ = """
import sys, time
from mlxcluster.data import DataSettings, load_dataset
began = time.perf_counter()
load_dataset(DataSettings(data=sys.argv[1]), validation_from_train=True)
print(time.perf_counter() - began)
"""


def rows(case: str, count: int):
    """Random words: prompts of 40 and answers of 10, or for the short cases, sums."""
    rng = random.Random(0)
    words = ["".join(rng.choices("etaoinshrdlu", k=rng.randint(2, 8))) for _ in range(5000)]

    def text(length: int) -> str:
        return " ".join(rng.choices(words, k=length))

    for number in range(count):
        if case.startswith("short"):
            yield {"prompt": f"What is {number} + 7?", "completion": f"It is {number + 7}."}
        elif case.startswith("chats"):
            turns = zip(("user", "assistant") * 2, (20, 10, 10, 10), strict=True)
            yield {"messages": [{"role": role, "content": text(n)} for role, n in turns]}
        else:
            yield {"prompt": f"{text(20)},\n{text(20)}?", "completion": text(10)}


def write(path: Path, case: str, count: int, is_large: bool) -> None:
    table = rows(case, count)
    if case == "long-row.jsonl" and is_large:
        table = [*table, {"prompt": "word " * 1_000_000, "completion": "Long."}]
    if path.suffix == ".parquet":
        import numpy as np
        import pyarrow.parquet

        arrow = pyarrow.Table.from_pylist(list(table))
        if case == "unused-floats.parquet" and is_large:
            floats = np.random.default_rng(0).random(count * 768, np.float32)
            arrow = arrow.append_column(
                "vector", pyarrow.FixedSizeListArray.from_arrays(floats, 768)
            )
        pyarrow.parquet.write_table(arrow, path)
        return
    with path.open("w", encoding="utf-8", newline="") as file:
        if path.suffix == ".csv":
            writer = csv.DictWriter(file, ["prompt", "completion"])
            writer.writeheader()
            writer.writerows(table)
        else:
            file.writelines(json.dumps(row) + "\n" for row in table)


def build_model(folder: Path) -> None:
    sys.path.insert(0, str(ROOT))
    from tests.support import tiny_models

    tiny_models.build("llama", folder)


def apart(function, *arguments) -> None:
    """In another process, because a child's peak memory starts at its parent's size."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(function, *arguments).result()


def finish(process: subprocess.Popen) -> float:
    """Its peak memory in MB."""
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"Failed: {' '.join(map(str, process.args))}")
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def read(path: Path) -> tuple[float, float]:
    process = subprocess.Popen([sys.executable, "-c", READ, path], stdout=subprocess.PIPE)
    return float(process.stdout.read() or "nan"), finish(process)


def train(path: Path, model: Path) -> tuple[float, float]:
    """The seconds until step 1 is recorded, and the peak memory."""
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "run")
        command = [sys.executable, "-m", "mlxcluster", "train", "--algo", "sft", "--steps", "1"]
        command += ["--model", model, "--data", path, "--out", out, "--val-examples", "0"]
        began = time.time()
        peak_mb = finish(subprocess.Popen(command, stdout=subprocess.DEVNULL))
        return (out / "metrics.jsonl").stat().st_mtime - began, peak_mb


def compare(case: str, large_rows: int, folder: Path, model: Path | None) -> str:
    counts = {"long-row.jsonl": (SMALL, SMALL), "unused-floats.parquet": (100_000, 100_000)}
    path, results = folder / case, []
    for is_large, count in enumerate(counts.get(case, (SMALL, large_rows))):
        apart(write, path, case, count, bool(is_large))
        reading_s, peak_mb = read(path)
        step_s, peak_mb = train(path, model) if model else (float("nan"), peak_mb)
        results.append((reading_s, step_s, peak_mb))
    file_mb = path.stat().st_size / 1e6
    path.unlink()
    (small_read, small_step, small_mb), (large_read, large_step, large_mb) = results
    once_read = (large_step - large_read) / (small_step - small_read)
    return (
        f"| {case} | {file_mb:.0f} | {small_read:.1f}, {large_read:.1f} "
        f"| {small_step:.1f}, {large_step:.1f} | {large_step / small_step:.2f} "
        f"| {once_read:.2f} | {small_mb:.0f} | {large_mb - small_mb:.0f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--only-reading", action="store_true", help="Do not train.")
    args = parser.parse_args()
    if unknown := set(args.cases) - set(CASES):
        parser.error(f"no such case: {', '.join(unknown)}")

    print(
        "| Case | Large file, MB | Reading, s | To step 1, s | Ratio | Ratio once read "
        "| Small peak, MB | Added, MB |\n" + "|---" * 8 + "|"
    )
    with tempfile.TemporaryDirectory() as name:
        model = None if args.only_reading else Path(name, "model")
        if model:
            apart(build_model, model)
        for case in args.cases or CASES:
            print(compare(case, args.rows, Path(name), model), flush=True)


if __name__ == "__main__":
    main()
