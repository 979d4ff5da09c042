"""Greedy summaries: our batched generation beside the library's, one prompt at a time.

    python scripts/bench/generation.py --data TLDR_FOLDER --backend torch

Both run SmolLM2-135M-Instruct in float32 on the same held-out prompts, with the defaults of
`evaluate_summarization`. Loading is not timed.
"""

import argparse
import time
from collections.abc import Callable, Sequence

from evaluation.subject import Subject, SubjectSettings
from mlxcluster.arrays import load_backend
from mlxcluster.arrays.random import Stream
from mlxcluster.collectives import Group
from mlxcluster.lm import Sampling, Tokenizer, load_predictor

Generate = Callable[[Sequence[int]], list[int]]
MAX_TOKENS = 128


def with_transformers(folder: str, max_tokens: int) -> Generate:
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)

    def generate(prompt: Sequence[int]) -> list[int]:
        tokens = torch.tensor([prompt])
        options = {"attention_mask": torch.ones_like(tokens), "do_sample": False}
        return model.generate(tokens, max_new_tokens=max_tokens, **options)[
            0, len(prompt) :
        ].tolist()

    return generate


def with_mlx_lm(folder: str, max_tokens: int) -> Generate:
    import mlx.core as mx
    import mlx_lm

    model, tokenizer = mlx_lm.load(folder)
    model.set_dtype(mx.float32)
    mx.eval(model.parameters())
    return lambda prompt: [
        part.token for part in mlx_lm.stream_generate(model, tokenizer, list(prompt), max_tokens)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", required=True)
    parser.add_argument("--backend", choices=["torch", "mlx"], required=True)
    parser.add_argument("--num-examples", type=int, default=50)
    args = parser.parse_args()

    xp = load_backend(args.backend, "cpu")
    given = SubjectSettings(
        base_model_only=True, data=args.data, num_examples=args.num_examples, max_tokens=MAX_TOKENS
    )
    subject = Subject(given, "summarize", None, Group())
    source, size = subject.source, given.batch_size
    prompts = sorted((prompt.tokens for prompt in subject.prompts), key=len)
    sampling = Sampling(MAX_TOKENS, Tokenizer(source).end_tokens, temperature=0)

    predictor, began, ours = load_predictor(source, xp, "float32"), time.perf_counter(), []
    for batch in (prompts[i : i + size] for i in range(0, len(prompts), size)):
        ours += [row for [row] in predictor.sample(batch, [[Stream()]] * len(batch), sampling)]
    our_s = time.perf_counter() - began

    generate = (with_mlx_lm if args.backend == "mlx" else with_transformers)(
        str(source.folder), MAX_TOKENS
    )
    generate(prompts[0][:8])
    began = time.perf_counter()
    theirs = [generate(prompt) for prompt in prompts]
    their_s = time.perf_counter() - began

    same = sum(a == b for a, b in zip(ours, theirs, strict=True))
    for name, rows, seconds in (("mlxcluster", ours, our_s), ("one at a time", theirs, their_s)):
        print(f"{name:14} {sum(map(len, rows))} tokens in {seconds:.1f} s")
    print(
        f"{their_s / our_s:.2f}x on {args.backend}; {same} of {len(ours)} summaries are identical"
    )


if __name__ == "__main__":
    main()
