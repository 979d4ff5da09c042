"""lm-evaluation-harness on a multiple-choice task: through our server, and through transformers.

    python scripts/bench/serve_harness.py [--local mlx,torch] [--model NAME] [--venv FOLDER]

The harness is installed in a virtual environment of its own, which borrows this one's packages.
The task is made here, so nothing but the harness and the model is downloaded.
"""

import argparse
import json
import random
import site
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path
from typing import Any

from serve import OURS, running

from mlxcluster.lm import ModelSettings

TOLERANCE = 1e-3  # Of a choice's log-likelihood, in float32.
CAPITALS = {
    "France": "Paris",
    "Japan": "Tokyo",
    "Peru": "Lima",
    "Kenya": "Nairobi",
    "Iceland": "Reykjavík",
    "Burkina Faso": "Ouagadougou",
    "Malaysia": "Kuala Lumpur",
    "Colombia": "Bogotá",
    "Bhutan": "Thimphu",
    "Moldova": "Chișinău",
    "Australia": "Canberra",
    "Eritrea": "Asmara",
}


def install(folder: Path) -> Path:
    """Gives the environment's Python."""
    paths = sysconfig.get_paths("venv", {"base": str(folder)})
    python = Path(paths["scripts"], "python")
    if not Path(paths["purelib"], "lm_eval").exists():
        venv.create(folder, symlinks=True)
        Path(paths["purelib"], "borrowed.pth").write_text("\n".join(site.getsitepackages()))
        subprocess.run([python, "-m", "pip", "install", "lm_eval[api]", "accelerate"], check=True)
    return python


def write_task(folder: Path) -> None:
    draw, rows = random.Random(0), []
    for country, capital in CAPITALS.items():
        choices = [capital, *draw.sample(sorted(set(CAPITALS.values()) - {capital}), 3)]
        draw.shuffle(choices)
        rows.append({"country": country, "choices": choices, "label": choices.index(capital)})
    (data := folder / "capitals.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = {
        "task": "capitals",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(folder / "cache")},
        "test_split": "test",
        "output_type": "multiple_choice",
        "num_fewshot": 2,
        "doc_to_text": "Question: What is the capital of {{country}}?\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    }
    (folder / "capitals.yaml").write_text(json.dumps(task))


def evaluate(python: Path, folder: Path, backend: str, arguments: str) -> tuple[Any, list[Any]]:
    """The metrics, and for each choice its log-likelihood and whether it is the greedy one."""
    out = folder / backend
    flags = ["--model", backend, "--model_args", arguments, "--device", "cpu", "--batch_size", "8"]
    flags += ["--tasks", "capitals", "--include_path", str(folder), "--output_path", str(out)]
    command = [str(python), "-m", "lm_eval", *flags, "--log_samples"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr)
    [results], [samples] = out.rglob("results_*.json"), out.rglob("samples_*.jsonl")
    metrics = json.loads(results.read_bytes())["results"]["capitals"]
    rows = map(json.loads, samples.read_bytes().splitlines())
    choices = [(float(x), greedy) for row in rows for x, greedy in row["filtered_resps"]]
    return {name: metrics[f"{name},none"] for name in ("acc", "acc_norm")}, choices


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=ModelSettings.model)
    parser.add_argument("--local", default="mlx,torch")
    parser.add_argument("--venv", type=Path, help="keep the harness there, for the next run")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        python = install(args.venv or folder / "venv")
        write_task(folder)
        theirs = evaluate(python, folder, "hf", f"pretrained={args.model},dtype=float32")
        with running([*OURS, "--local", args.local], args.model) as server:
            arguments = f"model={args.model},base_url={server.url}/v1/completions"
            arguments += ",tokenizer_backend=huggingface"
            ours = evaluate(python, folder, "local-completions", arguments)
    pairs = list(zip(ours[1], theirs[1], strict=True))
    furthest = max(abs(a - b) for (a, _), (b, _) in pairs)
    same_greedy = sum(a == b for (_, a), (_, b) in pairs)
    print(f"ours on {args.local}: {ours[0]}\ntransformers: {theirs[0]}")
    print(f"Of {len(pairs)} choices, log-likelihoods differ by at most {furthest:.1e}.")
    print(f"Whether a choice is the greedy one agrees for {same_greedy}.")
    if ours[0] != theirs[0] or furthest > TOLERANCE or same_greedy < len(pairs):
        sys.exit("They differ.")


if __name__ == "__main__":
    main()
