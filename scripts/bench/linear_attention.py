"""The memory of one gradient of a Qwen3.5-shaped model, beside mlx-lm's own training loss.

    python scripts/bench/linear_attention.py

The model is random, with three blocks of linear attention and one of full. They have the head sizes
of Qwen3.5-0.8B's and half their heads and width, since at full width mlx-lm takes over 14 GB. The
vocabulary is small, so that how the logits are made counts for little. Both sides take LoRA's
gradient from the same adapter on the same tokens, each in a process of its own. Run this from a
checkout.
"""

import argparse
import functools
import json
import os
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from grpo_runs import Child
from safetensors.numpy import load_file

SHAPE = {
    "vocab_size": 4096,
    "hidden_size": 512,
    "intermediate_size": 1792,
    "num_hidden_layers": 4,
    "full_attention_interval": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "linear_num_key_heads": 8,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "tie_word_embeddings": True,
}
GRADIENT = "adapters/adapters.safetensors"  # Saved as an adapter is, for mlx-lm's names.
# Computes the gradient, and gives a function that saves it to a folder.
Step = Callable[[], Callable[[Path], None]]


def build(top: Path) -> None:
    """Decays run from slow to fast over the heads, as a trained model's do."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    from mlxcluster.arrays import load_backend
    from tests.support import tiny_models
    from tests.support.language_models import load, nudged

    torch.manual_seed(0)
    library = AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen3_5_text", **SHAPE))
    for name, weight in library.named_parameters():
        if name.endswith("A_log"):
            weight.data = torch.linspace(-7, 2, len(weight))
    library.save_pretrained(tiny_models.build("llama", top / "model"))  # For its tokenizer.
    model, params = load(top / "model", xp := load_backend("torch", "cpu"))
    model.tuning.save(nudged(xp, params, 0.01), top)


def ours(top: Path, tokens: list[int], recomputes: bool) -> Step:
    from mlxcluster.arrays import load_backend
    from mlxcluster.lm.datum import Datum
    from tests.support.language_models import load

    model, _ = load(top / "model", xp := load_backend("mlx"), grad_checkpoint=recomputes)
    params, data = model.tuning.load(top), [Datum.completing(tokens[:1], tokens[1:])]

    def loss(log_probs: Any, _: Any) -> dict[str, Any]:
        return {"loss": -log_probs.mean()}

    def step() -> Callable[[Path], None]:
        xp.eval(grads := model.forward_backward(params, data, loss).grads)
        return lambda out: model.tuning.save(grads, out)

    return step


def mlx_lm(top: Path, tokens: list[int], recomputes: bool) -> Step:
    """As the step of its trainer, without the optimizer."""
    import mlx.core as mx
    from mlx import nn, utils
    from mlx_lm.tuner import trainer
    from mlx_lm.tuner.utils import load_adapters
    from mlx_lm.utils import load_model

    model, _ = load_model(top / "model", model_config={"model_type": "qwen3_5"})
    load_adapters(model.freeze(), str(top / "adapters")).train()
    if recomputes:
        trainer.grad_checkpoint(model.layers[0])
    state, gradient = [model.state], nn.value_and_grad(model, trainer.default_loss)
    compiled = mx.compile(lambda *batch: gradient(model, *batch), state, state)

    def save(grads: dict[str, Any], out: Path) -> None:
        (out / GRADIENT).parent.mkdir()
        mx.save_safetensors(out / GRADIENT, grads)

    def step() -> Callable[[Path], None]:
        mx.eval(found := compiled(mx.array([tokens]), mx.array([[0, len(tokens)]])))
        return functools.partial(save, dict(utils.tree_flatten(found[1])))

    return step


def measure(side: str, top: Path, args: argparse.Namespace) -> None:
    from mlxcluster.backends.mlx.setup import mx  # On Linux, this gives both sides OpenBLAS.

    def enforce_cap() -> None:
        while mx.get_peak_memory() < args.cap * 1e9:
            time.sleep(0.05)
        print(f"{side} needs more than {args.cap} GB. Pass a higher --cap.", flush=True)
        os._exit(1)

    threading.Thread(target=enforce_cap, daemon=True).start()
    tokens = np.random.default_rng(0).integers(SHAPE["vocab_size"], size=args.tokens + 1).tolist()
    step = {"ours": ours, "mlx-lm": mlx_lm}[side](top, tokens, args.grad_checkpoint)
    start = time.perf_counter()
    save = step()
    found = {"seconds": time.perf_counter() - start, "arrays": mx.get_peak_memory() / 1e9}
    (top / side).mkdir()
    save(top / side)
    (top / side / "found.json").write_text(json.dumps(found))


def compare(top: Path) -> None:
    def run(part: str) -> float:
        words = [sys.executable, *sys.argv, "--part", part, str(top)]
        return Child(words, {"PYTHONPATH": Path(__file__).parents[2]}).wait()

    run("build")
    found = {}
    print("            MLX's peak, GB   Resident peak, GB   Seconds")
    for side in ("ours", "mlx-lm"):
        resident = run(side)
        figures = json.loads((top / side / "found.json").read_text())
        found[side] = np.array([figures["arrays"], resident, figures["seconds"]])
    for name, row in (found | {"ratio": found["ours"] / found["mlx-lm"]}).items():
        print(f"{name:10}{row[0]:16.2f}{row[1]:20.2f}{row[2]:10.2f}")
    mine, theirs = (load_file(top / side / GRADIENT) for side in found)
    assert mine.keys() == theirs.keys()
    gap = max(np.linalg.norm(mine[n] - x) / np.linalg.norm(x) for n, x in theirs.items())
    print(f"Of {len(mine)} gradients, the furthest from mlx-lm's is off by {gap:.1e} of its norm.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", type=int, default=1024)
    parser.add_argument("--grad-checkpoint", action="store_true", help="on both sides")
    parser.add_argument("--cap", type=float, default=16, help="the most GB that a side may take")
    parser.add_argument("--part", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if not args.part:
        with tempfile.TemporaryDirectory() as folder:
            compare(Path(folder))
    elif args.part[0] == "build":
        build(Path(args.part[1]))
    else:
        measure(args.part[0], Path(args.part[1]), args)


if __name__ == "__main__":
    main()
