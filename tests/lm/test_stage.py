"""Every architecture on a stage, against transformers run one sequence at a time."""

import functools
from importlib.util import find_spec

import numpy as np
import pytest
import torch

from mlxcluster.arrays import NUMPY, load_backend
from mlxcluster.arrays.random import Stream
from mlxcluster.inference.batch import Batch, Change, Piece
from mlxcluster.inference.decoder import Caching
from mlxcluster.inference.runner import Runner
from mlxcluster.inference.sampling import Filter, draw
from mlxcluster.lm import Sampling, find_model, load_predictor
from mlxcluster.lm.weight_mapping import canonical
from tests.support import needs_mlx
from tests.support.architectures import ONE_OF_EACH_KIND
from tests.support.backends import AS_GPU
from tests.support.language_models import (
    COMPLETIONS,
    PROMPT,
    as_data,
    load,
    our_grads,
    relative_error,
    torch_grads,
    torch_log_probs,
    with_transformers,
)
from tests.support.matrices import by_default_only, long_matrix
from tests.support.tiny_models import ARCHITECTURES, MORE_ENDS

LONG = (PROMPT * 3)[:19]  # Past every window and RoPE threshold.
HYBRIDS = ("qwen3_next", "qwen3_5_text", "qwen3_5_moe", "qwen3_5", "lfm2")
oracle = functools.lru_cache(maxsize=1)(with_transformers)


def assert_gradients(model, params, folder, family):
    reference = oracle(folder)
    reference.zero_grad()
    (torch_log_probs(reference, LONG, temperature=0.7) ** 2).sum().backward()
    kind = find_model(str(folder)).model_type
    theirs = {canonical(kind, name): x for name, x in torch_grads(reference).items()}
    theirs = {name: x for name, x in theirs.items() if name in params}  # Experts are laid out anew.
    assert len(theirs) > 10
    for micro_batch, model.recomputes in [(4, False), (3, False), (3, True)]:
        options = {"temperature": 0.7, "micro_batch": micro_batch}
        ours = our_grads(model, params, as_data(LONG), lambda x: (x * x).sum(), **options)
        assert relative_error({name: ours[name] for name in theirs}, theirs) < 1e-3
    if not model.xp.as_cpu:  # With no shared prompt, every model takes one compiled pass.
        unshared, model.recomputes = [d._replace(shared_prefix=0) for d in as_data(LONG)], False
        ours = our_grads(model, params, unshared, lambda x: (x * x).sum(), temperature=0.7)
        assert relative_error({name: ours[name] for name in theirs}, theirs) < 1e-3
        assert model._one_pass._compile == model.xp.compile


def assert_samples(predictor, folder):
    prompts, sizes = [LONG, LONG[:12], LONG[:1]], [3, 2, 2]
    streams = [[Stream(p, g) for g in range(size)] for p, size in enumerate(sizes)]
    sampling = Sampling(10, set(MORE_ENDS), 0.8, top_p=0.9, scored=True)
    groups = predictor.generate(prompts, streams, sampling)
    for p, g in [(p, g) for p, size in enumerate(sizes) for g in range(size)]:
        tokens, stream = groups[p][g].tokens, Stream(p, g)
        with torch.no_grad():
            logits = oracle(folder)(torch.tensor([prompts[p] + tokens[:-1]])).logits[0]
        logits = logits[-len(tokens) :]
        assert tokens == [draw(NUMPY, x[None], [stream], Filter(0.8, 0.9)) for x in logits.numpy()]
        expected = (logits / 0.8).log_softmax(-1)[range(len(tokens)), tokens]
        np.testing.assert_allclose(groups[p][g].log_probs, expected, atol=5e-4)
        assert not set(tokens[:-1]) & set(MORE_ENDS)
        assert len(tokens) == 10 or tokens[-1] in MORE_ENDS


# By default each family takes a GPU's code on one backend. test_architectures has the CPU's code.
ON_A_CPU = [
    pytest.param("mlx", marks=[needs_mlx, long_matrix]),
    pytest.param("torch", marks=long_matrix),
]


@pytest.mark.sampled
@pytest.mark.parametrize("xp", [*ON_A_CPU, *AS_GPU], indirect=True)
@pytest.mark.parametrize("family", ARCHITECTURES)
def test_scores_samples_and_gradients(tiny, xp, family):
    """With a shared prompt, in one pass, in micro-batches and with blocks run again."""
    model, params = load(folder := tiny(family), xp, lora_rank=0)
    predictor = model.at(params)
    fastest = Caching.HYBRID if family in HYBRIDS else Caching.PACKED
    is_own_attention = (family, xp.name) == ("deepseek_v3", "mlx")
    assert predictor.stage.caching is (Caching.LIBRARY if is_own_attention else fastest)
    for prompt in (LONG, LONG[:1]):
        expected = torch_log_probs(oracle(folder), prompt).detach()
        np.testing.assert_allclose(predictor.score(prompt, COMPLETIONS), expected, atol=5e-4)
    assert_samples(predictor, folder)
    assert_gradients(model, params, folder, family)


@pytest.mark.parametrize("family", by_default_only(ONE_OF_EACH_KIND, ARCHITECTURES))
def test_stages_on_alternating_backends(tiny, family):
    """The first holds only the embedding and the head. A fork goes on beside its source."""
    source = find_model(str(tiny(family)))
    first = load_predictor(source, load_backend("torch", "cpu"), "float32", range(0))
    runners = [Runner(first.decoder())]
    for i, blocks in enumerate(first.stage.units):
        xp = load_backend("mlx" if i % 2 == 0 and find_spec("mlx_lm") else "torch", "cpu")
        runners.append(Runner(load_predictor(source, xp, "float32", blocks, ends=False).decoder()))
    rows = [LONG, [*LONG[:11], *range(90, 98)]]
    with torch.no_grad():
        expected = oracle(tiny(family))(torch.tensor(rows)).logits.numpy()
    steps = [[(0, 0, 11)], [(0, 11, 12), (1, 11, 14)], [(0, 12, 13), (1, 14, 15)], [(1, 15, 19)]]
    for parts in steps:
        pieces = [Piece(row, start, end - start, True) for row, start, end in parts]
        tokens = [token for row, start, end in parts for token in rows[row][start:end]]
        batch, x = Batch(tokens, pieces, [Change(1, 0, 11)] * (parts is steps[1])), None
        for runner in runners:
            x = runner.xp.to_host(runner.run(batch, x if x is None else runner.xp.asarray(x)))
        found = runners[0].xp.to_host(runners[0].logits(runners[0].xp.asarray(x)))
        wanted = np.concatenate([expected[row, start:end] for row, start, end in parts])
        np.testing.assert_allclose(found, wanted, atol=5e-4)
