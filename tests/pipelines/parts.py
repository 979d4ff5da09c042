"""Tiny quantized runs, and memory limits under which they must be split."""

import functools
import math
import shlex
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from mlxcluster.algorithms.layout import NoRoom
from mlxcluster.algorithms.nodes import PROCESS_BYTES, Node
from mlxcluster.cli.train_arguments import parse_train_arguments
from tests.support import tiny_models
from tests.support.language_models import relative_error
from tests.support.runs import column, lines, write_rows

# Wide enough for groups of 64, and deep enough for three stages.
_WIDE = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 3}
FAMILIES = {
    "dense": ("qwen2", _WIDE),
    "mixture": ("qwen3_moe", _WIDE | {"moe_intermediate_size": 64}),
    "hybrid": ("lfm2", _WIDE | {"layer_types": ["conv", "full_attention", "conv"]}),
    "judge": ("llama", {"max_position_embeddings": 4096}),
    "heavy": ("qwen2", {"hidden_size": 128, "intermediate_size": 2048, "num_hidden_layers": 6}),
}
# With plain SGD, the weights show the gradient's scale.
GRPO = (
    "--algo grpo --data rows.jsonl --reward reward.py:remainder --prompts-per-step 3 "
    "--group-size 4 --max-tokens 8 --val-examples 2 --optimizer sgd --momentum 0.9 --lr 0.05 "
    "--warmup-steps 0 "
    "--lr-schedule constant --max-grad-norm 0 --dtype fp32 --device cpu --lora-rank 2 --steps 2"
)
REWARD = "def remainder(completion_ids):\n    return [sum(ids) % 5 for ids in completion_ids]\n"


def builder(tmp_path_factory):
    @functools.cache
    def folder(kind):
        family, sizes = FAMILIES[kind]
        return tiny_models.build(family, tmp_path_factory.mktemp(kind), "bfloat16", **sizes)

    return folder


def write_inputs():
    rows = [{"prompt": f"Post {i}: " + "la " * (i % 5), "completion": f"A {i}"} for i in range(40)]
    write_rows("rows.jsonl", rows)
    Path("reward.py").write_text(REWARD)


def limit_for(flags, stages):
    """A --max-memory under which that run needs just so many ranks."""
    plan = parse_train_arguments(shlex.split(flags)).plan()

    def least(ranks):
        low, high = PROCESS_BYTES, 2 * PROCESS_BYTES
        while high - low > 1000:
            middle = (low + high) / 2
            try:
                plan.layout(
                    "float32", lambda _, x=middle: [Node("", x, 1, PROCESS_BYTES)] * ranks, 0
                )
                high = middle
            except NoRoom:
                low = middle
        return high

    enough, too_little = least(stages), least(stages - 1)
    assert enough < too_little
    return f"--max-memory {math.ceil((enough + too_little) / 2)}B"


def weights(run):
    folder = Path(run, "latest")
    adapter = folder / "adapters/adapter_model.safetensors"
    return load_file(adapter if adapter.exists() else folder / "model.safetensors")


def assert_same_run(run, oracle, start=None):
    """The same completions, and the same change of the weights from their `start`."""
    for journal in ("rollouts.jsonl", "validation.jsonl"):
        ours, theirs = (column(lines(f"{x}/{journal}"), "completion") for x in (run, oracle))
        assert ours == theirs and (ours or journal == "validation.jsonl")
    ours, theirs = weights(run), weights(oracle)
    moved = [name for name in theirs if start or "lora_B" in name]
    ours, theirs = (
        {name: x[name] - (start[name].astype(np.float32) if start else 0) for name in moved}
        for x in (ours, theirs)
    )
    assert all(x.any() for name, x in theirs.items() if "proj" in name)
    assert relative_error(ours, theirs) < 1e-3
