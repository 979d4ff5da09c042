"""A stage's KV cache and its weights, and the engine that reads tokens a step late."""

import numpy as np
import pytest
import torch

from mlxcluster.arrays import NUMPY, load_backend
from mlxcluster.inference.batch import Batch, Change, Piece
from mlxcluster.inference.engine import Engine
from mlxcluster.inference.kv_cache import SlotPool
from mlxcluster.inference.pipeline import Pipeline
from mlxcluster.inference.requests import Request
from mlxcluster.inference.runner import Runner
from mlxcluster.inference.scheduler import Limits
from mlxcluster.lm import find_model, load_predictor
from mlxcluster.lm.sizes import measure
from tests.support import needs_mlx, tiny_models
from tests.support.language_models import PROMPT, with_transformers
from tests.support.tiny_models import MORE_ENDS


def test_a_fork_takes_no_slots_and_they_are_free_when_the_last_user_is_gone():
    pool = SlotPool(NUMPY)
    assert pool.extend(0, 4).tolist() == [0, 1, 2, 3]
    pool.fork(1, 0, 3)
    pool.forget(0)
    assert pool.extend(1, 2).tolist() == [0, 1, 2, 3, 4]
    pool.forget(1)
    assert pool.extend(2, 5).tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.15)])
def test_a_sequence_goes_on_from_part_of_another(xp, tiny, dtype, tolerance):
    runner = Runner(load_predictor(find_model(str(tiny("llama"))), xp, dtype).decoder())

    def logits(tokens, piece, *changes):
        found = runner.logits(runner.run(Batch(tokens, [piece], changes)))
        return runner.xp.to_host(runner.xp.astype(found, "float32"))

    logits([*PROMPT[:3], 9, 9], Piece(0, 0, 5, True))
    ours = [
        logits(PROMPT[3:6], Piece(1, 3, 3, True), Change(1, 0, 3), Change(0)),
        logits(PROMPT[6:], Piece(1, 6, 1, True)),
    ]
    theirs = with_transformers(tiny("llama"))(torch.tensor([PROMPT])).logits[0, 3:].detach()
    np.testing.assert_allclose(np.concatenate(ours), theirs, atol=tolerance)


@pytest.mark.parametrize("family", ["llama", "lfm2", "gemma2"])
def test_greedy_replies_are_transformers_whenever_requests_come_and_are_preempted(xp, tiny, family):
    runner = Runner(load_predictor(find_model(str(tiny(family))), xp, "float32").decoder())
    engine = Engine(Pipeline(runner), Limits(3, 512, 1, runner.forks_anywhere, chunk_tokens=4))
    prompts = [PROMPT, PROMPT, PROMPT[:4], PROMPT[2:], PROMPT * 2, PROMPT[:1]]
    arrivals, replies = dict(zip([0, 1, 2, 6, 7, 20], range(6), strict=True)), [[] for _ in prompts]
    for step in range(200):
        if (i := arrivals.get(step)) is not None:
            request = Request(i, prompts[i], len(prompts[i]), 12, MORE_ENDS, client="aaabba"[i])
            engine.scheduler.add(request)
        for token in engine.step():
            replies[token.request].append(token.token)
    assert engine.is_idle
    reference = with_transformers(tiny(family))
    for prompt, reply in zip(prompts, replies, strict=True):
        logits = reference(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]
        assert reply == logits.argmax(-1).tolist()
        assert not set(reply[:-1]) & set(MORE_ENDS)
        assert len(reply) == 12 or reply[-1] in MORE_ENDS


def test_a_stage_holds_only_its_own_weights(xp, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 4}
    source = find_model(str(tiny_models.build("llama", tmp_path, **sizes)))
    if xp.name == "mlx":
        import gc

        import mlx.core as mx

        gc.collect()
        before = mx.get_active_memory()
        predictor = load_predictor(source, xp, "float32", range(1, 2), ends=False)
        held = mx.get_active_memory() - before
        assert 0.99 < held / measure(source, "float32").units[1].weight_bytes < 1.1
    else:
        predictor = load_predictor(source, xp, "float32", range(1, 2), ends=False)
        others = [
            x for name, x in predictor.stage.model.library.named_parameters() if ".1." not in name
        ]
        assert {x.untyped_storage().nbytes() for x in others} == {4}


@needs_mlx
def test_a_quantized_model_is_split_as_mlx_lm_runs_it(tiny, tmp_path):
    import mlx.core as mx
    import mlx_lm

    xp, folder = load_backend("mlx", "cpu"), tmp_path / "quantized"
    mlx_lm.convert(str(tiny("qwen2")), str(folder), quantize=True, q_group_size=32, dtype="float32")
    source, batch = find_model(str(folder)), Batch(PROMPT, [Piece(0, 0, len(PROMPT), True)])
    first, second = (
        Runner(load_predictor(source, xp, "float32", range(i, i + 1), ends=not i).decoder())
        for i in (0, 1)
    )
    rope = source.config["rope_parameters"]  # mlx-lm looks for these keys only at the top.
    theirs = mlx_lm.load(str(folder), model_config=rope)[0](mx.array([PROMPT]))[0]
    np.testing.assert_allclose(first.logits(second.run(batch, first.run(batch))), theirs, atol=1e-3)
