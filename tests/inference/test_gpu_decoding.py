"""A GPU's way to decode: a padded row for each sequence, tokens read a step late, and graphs."""

import random
import weakref

import pytest
import torch

from mlxcluster.arrays.random import Stream
from mlxcluster.backends.torch.graph import Tape, capture
from mlxcluster.inference import row_cache
from mlxcluster.inference.engine import Engine
from mlxcluster.inference.pipeline import Pipeline
from mlxcluster.inference.requests import Request
from mlxcluster.inference.runner import Runner
from mlxcluster.inference.scheduler import Limits
from mlxcluster.lm import Sampling, find_model, load_predictor
from scripts.bench.counting import mlx_counts, torch_counts
from tests.support.backends import backend_named, on_gpu_paths
from tests.support.language_models import PROMPT, load, with_transformers
from tests.support.tiny_models import MORE_ENDS


def counting(xp):
    return mlx_counts() if xp.name == "mlx" else torch_counts()


def engine_of(folder, xp, max_batch, cache_tokens, chunk_tokens=8):
    runner = Runner(load_predictor(find_model(str(folder)), xp, "float32").decoder(), cache_tokens)
    limits = Limits(max_batch, cache_tokens, 1, runner.forks_anywhere, chunk_tokens)
    return Engine(Pipeline(runner), limits), runner


def replies_to(engine, arrivals):
    """`arrivals` are requests, each with the step at which it comes."""
    replies, step = {request.id: [] for _, request in arrivals}, 0
    while not engine.is_idle or step <= max(at for at, _ in arrivals):
        for request in (request for at, request in arrivals if at == step):
            engine.scheduler.add(request)
        for token in engine.step():
            replies[token.request].append(token.token)
        step += 1
    return replies


def assert_greedy(folder, arrivals, replies):
    reference = with_transformers(folder)
    for _, request in arrivals:
        prompt, reply = request.tokens, replies[request.id]
        with torch.no_grad():
            logits = reference(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]
        for i in range(len(reply)):
            logits[i, sorted(set(reply[:i]))] -= request.presence_penalty
        assert reply == logits.argmax(-1).tolist()
        assert len(reply) == request.max_tokens or reply[-1] in request.end_tokens


@pytest.fixture
def replays(monkeypatch):
    calls, replay = [], Tape.replay
    monkeypatch.setattr(Tape, "replay", lambda self: calls.append(replay(self)))
    return calls


@on_gpu_paths
@pytest.mark.parametrize("family", ["gpt2", "gemma3", "lfm2"])
def test_replies_are_transformers_as_rows_join_fork_grow_and_leave(xp, tiny, family, monkeypatch):
    monkeypatch.setattr(row_cache, "GROWTH_TOKENS", 8)
    draw, arrivals = random.Random(family), []
    stems = [[draw.randrange(30, 256) for _ in range(30)] for _ in range(2)]
    for i in range(16):
        prompt = draw.choice(stems)[: draw.choice([1, 2, 9, 9, 17, 30])]
        options = {"client": draw.choice("aab"), "presence_penalty": draw.choice([0, 0, 0, 1.5])}
        request = Request(
            i, prompt, len(prompt), draw.choice([1, 2, 9, 20]), MORE_ENDS[:9], **options
        )
        arrivals.append((draw.randrange(40), request))
    engine, runner = engine_of(tiny(family), xp, max_batch=5, cache_tokens=140)
    assert_greedy(tiny(family), arrivals, replies_to(engine, arrivals))

    replies_to(engine, [(0, Request(16, PROMPT[:1], 1, 5, ()))])  # By which the others are idle.
    blocks = {place.block for place in runner._keys._places.values()}
    held = [block.layers[0][0].shape for block in blocks]
    assert sum(rows * positions for rows, _, positions, _ in held) <= 140 + 8


@pytest.mark.parametrize(("family", "is_replayed"), [("gemma3", True), ("mixtral", False)])
def test_a_graph_outlasts_rows_that_end_unless_the_host_is_needed(
    tiny, family, is_replayed, replays
):
    model, params = load(tiny(family), backend_named("torch-as-gpu"), lora_targets=("all",))
    runner = Runner(model.at(params).decoder())
    engine = Engine(Pipeline(runner), Limits(4, 512))
    arrivals = [(0, Request(i, PROMPT[i:], len(PROMPT) - i, 8 + 4 * i, ())) for i in range(4)]
    assert_greedy(tiny(family), arrivals, replies_to(engine, arrivals))
    # 15 steps with at least half of the rows, and 4 with one. Each block's first 3 are not.
    assert len(replays) == (13 if is_replayed else 0)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x * x.sum().item(),
        lambda x: x * x.tolist()[0],
        lambda x: x[x > 0].sum(),
        lambda x: x + torch.tensor([1.0, 2.0]),
    ],
)
def test_a_function_that_needs_the_host_is_not_recorded(f):
    with torch.inference_mode():
        assert capture(f, [torch.ones(2)]) is None


def test_a_graph_keeps_the_weights_that_it_reads_and_nothing_made_from_them():
    weights, seen = [torch.arange(6).reshape(2, 3)], []

    def product(x):
        unpacked = weights[0].float()
        seen.extend(map(weakref.ref, (weights[0], unpacked)))
        return x @ unpacked

    with torch.inference_mode():
        replay = capture(product, [torch.ones(2)])
        weights.clear()
        assert [ref() is not None for ref in seen] == [True, False]
        assert replay(torch.tensor([1.0, 10.0])).tolist() == [30, 41, 52]


@on_gpu_paths
@pytest.mark.parametrize("has_work_behind", [False, True])
def test_a_download_counts_as_a_wait_unless_more_work_was_launched(xp, has_work_behind):
    x = xp.zeros([4])
    with counting(xp) as counts:
        read = xp.download({"x": x + 1})
        if has_work_behind:
            xp.launch(x + 2)
        read()
    assert counts.waits == (not has_work_behind)


@on_gpu_paths
def test_a_token_costs_the_same_at_any_batch_and_nothing_waits_for_it(xp, tiny):
    found = []
    for rows in (2, 16):
        engine, _ = engine_of(tiny("llama"), xp, rows, 4096, chunk_tokens=512)
        for i in range(rows + 3):  # Some wait in line.
            prompt = [40 + i] * (1 + i)
            engine.scheduler.add(Request(i, prompt, len(prompt), 20, (), temperature=1.0))
        for _ in range(6):
            engine.step()
        with counting(xp) as counts:
            assert len(engine.step()) == rows
        found.append(counts)
    assert 0 < found[1].launches <= found[0].launches + 3  # To put the rows in order, and back.
    assert [counts.waits for counts in found] == [0, 0]


@on_gpu_paths
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_lora_is_merged_for_sampling_only_where_that_rounds_nothing_away(xp, tiny, dtype):
    def sample(room):
        model, params = load(tiny("qwen2"), xp, dtype)
        predictor = model.at({name: x + 0.02 for name, x in params.items()})
        predictor.copy_weights(room)
        before = predictor.score(PROMPT, [PROMPT])
        with counting(xp) as counts:
            [[found]] = predictor.generate([PROMPT], [[Stream(0)]], Sampling(3, (), scored=True))
        assert (predictor.score(PROMPT, [PROMPT]) == before).all()
        return found, predictor.copy_weights(room), counts.launches

    (apart, no_bytes, launches), (merged, size, merged_launches) = sample(0), sample(1e9)
    assert merged.tokens == apart.tokens and no_bytes == 0
    assert merged.log_probs == pytest.approx(apart.log_probs, abs=1e-5)
    assert bool(size) == (merged_launches < launches) == (dtype == "float32")
