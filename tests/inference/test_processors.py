"""min_p, the repetition penalty and a prompt's scores, against transformers."""

import numpy as np
import pytest
import torch
from transformers import MinPLogitsWarper, RepetitionPenaltyLogitsProcessor

from mlxcluster.arrays.random import Stream
from mlxcluster.inference import scores
from mlxcluster.inference.engine import Engine
from mlxcluster.inference.pipeline import Pipeline
from mlxcluster.inference.processors import process
from mlxcluster.inference.requests import Request
from mlxcluster.inference.runner import Runner
from mlxcluster.inference.sampling import Filter, draw
from mlxcluster.inference.scheduler import Limits, Running
from mlxcluster.lm import find_model, load_predictor
from tests.support.backends import on_all_paths
from tests.support.language_models import with_transformers

LOGITS = np.random.default_rng(0).normal(size=(1, 20)).astype("float32")


@pytest.mark.parametrize(("temperature", "min_p"), [(1.0, 0.3), (0.5, 0.2), (2.0, 1.0)])
def test_min_p_keeps_what_transformers_does(xp, temperature, min_p):
    kept = MinPLogitsWarper(min_p)(None, torch.tensor(LOGITS) / temperature)[0].isfinite()
    streams, logits = [Stream(row) for row in range(400)], xp.asarray(LOGITS.repeat(400, 0))
    drawn = draw(xp, logits, streams, Filter(temperature, min_p=min_p))
    assert set(drawn.tolist()) == set(np.flatnonzero(kept))


def test_the_repetition_penalty_is_transformers_as_a_reply_grows(xp):
    penalties = [1.3, 1.0, 0.7]
    rows = [
        Running(Request(0, [], 3, 9, (), repetition_penalty=penalty), [1, 2, 2], 0, 0)
        for penalty in penalties
    ]
    for token in (4, 6, 1):
        ours = xp.to_host(process(xp, xp.asarray(LOGITS.repeat(3, 0)), rows))
        for row, penalty, found in zip(rows, penalties, ours, strict=True):
            theirs = RepetitionPenaltyLogitsProcessor(penalty)
            expected = theirs(torch.tensor([row.tokens]), torch.tensor(LOGITS))[0]
            np.testing.assert_allclose(found, expected, rtol=1e-6)
            row.tokens.append(token)


@on_all_paths
@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_prompts_are_scored_as_transformers_does_among_other_requests(
    xp, tiny, family, monkeypatch
):
    monkeypatch.setattr(scores, "LOGIT_ROWS", 5)
    runner = Runner(load_predictor(find_model(str(tiny(family))), xp, "float32").decoder())
    engine = Engine(Pipeline(runner), Limits(3, 512, 1, runner.forks_anywhere, chunk_tokens=12))
    stem = list(range(40, 70))
    prompts = [stem, [*stem, 80, 81], [*stem, 90], [*stem[:9], 7], [50], stem]
    for i, prompt in enumerate(prompts):
        request = Request(i, prompt, len(prompt), i % 3 if i else 9, (), logprobs=2)
        engine.scheduler.add(request._replace(scores_prompt=i > 0))
    firsts = {}
    while not engine.is_idle:
        for token in engine.step():
            assert not (token.request in firsts and token.prompt_scores)
            firsts.setdefault(token.request, token)
    reference = with_transformers(tiny(family))
    for i, prompt in list(enumerate(prompts))[1:]:
        expected = reference(torch.tensor([prompt])).logits[0, :-1].log_softmax(-1).detach()
        found = zip(firsts[i].prompt_scores, expected, prompt[1:], strict=True)
        for (logprob, likeliest), theirs, token in found:
            assert logprob == pytest.approx(float(theirs[token]), abs=2e-4)
            assert [other for other, _ in likeliest] == theirs.topk(2).indices.tolist()
    assert firsts[5].cached_tokens == (29 if runner.forks_anywhere else 0)
