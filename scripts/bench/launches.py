"""What a GPU is asked to do, counted on a CPU: ours beside mlx-lm's, transformers' and TRL's.

    python scripts/bench/launches.py [--only decoding training] [--backend mlx torch] [--kinds]

All run the same random 24-layer Llama in bfloat16, on a GPU's code. `counting.py` has the method.
"""

import argparse
import importlib
import os
import sys
import tempfile
from pathlib import Path

os.environ["MLXCLUSTER_AS_GPU"] = "1"
sys.path.insert(0, str(Path(__file__).parents[2]))

from tests.support.tiny_models import build

PARTS, BACKENDS = ["decoding", "training"], ["mlx", "torch"]


def make_model(folder: Path) -> Path:
    """With small weights, which stay finite while the norms are only counted."""
    from transformers import AutoConfig, AutoModelForCausalLM

    build("llama", folder, "bfloat16", num_hidden_layers=24, max_position_embeddings=4096)
    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)).save_pretrained(folder)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--backend", nargs="+", choices=BACKENDS, default=BACKENDS)
    parser.add_argument("--kinds", action="store_true", help="also list the launches by kind")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model = make_model(Path(folder))
        for backend in args.backend:
            print(f"\n| On {backend} | Launches | The peer's | Ratio | Waits | Python, ratio |")
            print("|---|---|---|---|---|---|")
            for part in args.only:
                for row in getattr(importlib.import_module(f"launches_{part}"), backend)(model):
                    row.show(kinds=args.kinds)


if __name__ == "__main__":
    main()
