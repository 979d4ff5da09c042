"""What `export` finds out about the model that it wrote: what loads it, and what it lost."""

import itertools
import logging
from collections.abc import Collection
from pathlib import Path
from typing import Any

from mlxcluster.arrays import Host
from mlxcluster.data import Dataset, DataSettings, load_dataset
from mlxcluster.errors import InputError
from mlxcluster.lm import ChatEncoder
from mlxcluster.lm.backend import load_errors
from mlxcluster.lm.blockwise import Pair
from mlxcluster.training.answers import AnswerEncoder
from mlxcluster.training.prompts import PromptEncoder, context_of, prompt_limit
from mlxcluster.training.splits import data_of, is_of_prompts

log = logging.getLogger(__name__)

PROBES, PROBE_PROMPT_TOKENS, PROBE_ANSWER_TOKENS = 8, 512, 64


def check_loads(folder: Path, backends: Collection[str]) -> dict[str, str]:
    """Each of those backends' libraries that is installed finds no tensor missing."""
    if not (errors := load_errors(folder, backends)):
        return {"Loads in": "mlxcluster. mlx-lm is not installed, so it was not tried."}
    loading = [library for library, error in errors.items() if error is None]
    problems = [
        f"{library} does not load it: {error}." for library, error in errors.items() if error
    ]
    if not loading:
        raise InputError(f"The export failed. {' '.join(problems)} Use the checkpoint as it is.")
    for problem in problems:
        log.warning(f"{problem} Use {loading[0]}.")
    return {"Loads in": " and ".join(loading)}


def held_out_answers(chats: ChatEncoder, trained: dict[str, Any]) -> list[Pair]:
    """Held-out answers of the checkpoint's data, or of the sample where those are not at hand."""
    answer_tokens = min(PROBE_ANSWER_TOKENS, context_of(chats.source) // 2)
    limit = prompt_limit(chats.source, PROBE_PROMPT_TOKENS, answer_tokens)
    prompts = PromptEncoder(chats, trained.get("system_prompt", ""), limit)
    encode = AnswerEncoder(prompts, "last", answer_tokens, trained.get("drop_reasoning", False))

    def probes_of(data: Dataset) -> list[Pair]:
        examples = (data.test or data.validation or data.train).sample(8 * PROBES)
        fitting = itertools.islice(filter(None, map(encode, examples)), PROBES)
        if not (last := [answered.data[-1] for answered in fitting]):
            raise InputError(f"No row of {data.name} has an answer that fits.")
        return [(d.tokens[: d.start], d.tokens[d.start :][:answer_tokens]) for d in last]

    if is_of_prompts(trained):
        try:
            return probes_of(data_of(trained))
        except InputError as error:
            log.info(f"The loss is measured on the bundled sample, since: {error}")
    return probes_of(load_dataset(DataSettings()))


def compare(exported: Host, before: list[Host], answers: int, remedy: str) -> dict[str, str]:
    """From each token's loss. `before` has the unfused model's, and then any base model's."""
    unfused, base = before[0], before[-1]
    report = {
        "Loss": f"{exported.mean():.5f} exported, {unfused.mean():.5f} unfused "
        f"({exported.mean() - unfused.mean():+.5f}, on {answers} answers)"
    }
    if effect := float(abs(unfused - base).mean()):
        error = float(abs(exported - unfused).mean())
        report["Loss"] += f", {base.mean():.5f} without the adapter"
        report["Error"] = f"{error:.2g} a token, against the adapter's own effect of {effect:.2g}"
        if error > effect / 4:
            log.warning(
                f"Rounding changes this model by over a quarter as much as training did. {remedy}"
            )
    return report
