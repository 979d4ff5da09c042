"""One example as the model gets it, for `--dry-run`, with the trained tokens in brackets."""

import itertools

from mlxcluster.lm import Tokenizer
from mlxcluster.lm.datum import Datum
from mlxcluster.training.answers import Answered
from mlxcluster.training.application import Summary
from mlxcluster.training.pairs import Pair
from mlxcluster.training.prompts import Prompt

OPEN, CLOSE = "⟦", "⟧"


def of_prompt(prompt: Prompt, tokenizer: Tokenizer) -> Summary:
    trained = f"{OPEN}the completions that are sampled here{CLOSE}"
    return {
        "Row": f"{prompt.example.row.where}: {len(prompt.tokens)} tokens, and then what is "
        f"trained, in {OPEN}{CLOSE}",
        "Prompt": tokenizer.show(prompt.tokens) + trained,
        "Reference": prompt.example.reference or "(none)",
    }


def of_answered(answered: Answered, tokenizer: Tokenizer) -> Summary:
    data = answered.data
    tokens, trained = sum(len(d.tokens) for d in data), sum(sum(d.loss_mask) for d in data)
    row = f"{answered.example.row.where}: {tokens} tokens, {trained} trained, in {OPEN}{CLOSE}"
    if len(data) == 1:
        return {"Row": row, "Example": _marked(data[0], tokenizer)}
    parts = {f"Part {i}": _marked(datum, tokenizer) for i, datum in enumerate(data, 1)}
    return {"Row": f"{row}. A turn whose history is rewritten or cut is trained apart."} | parts


def of_pair(pair: Pair, tokenizer: Tokenizer) -> Summary:
    counts = " and ".join(str(datum.trained) for datum in pair.data)
    return {
        "Row": f"{pair.example.row.where}: {counts} tokens are compared, in {OPEN}{CLOSE}",
        "Chosen": _marked(pair.chosen, tokenizer),
        "Rejected": _marked(pair.rejected, tokenizer),
    }


def _marked(datum: Datum, tokenizer: Tokenizer) -> str:
    """The text with trained spans marked. A span's text depends on the tokens before it."""
    text, shown, end = "", 0, 0
    for is_trained, run in itertools.groupby(datum.loss_mask):
        end += len(list(run))
        so_far = tokenizer.show(datum.tokens[:end])
        text += f"{OPEN}{so_far[shown:]}{CLOSE}" if is_trained else so_far[shown:]
        shown = len(so_far)
    return text
