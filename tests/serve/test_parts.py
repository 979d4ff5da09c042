"""The parts that need no server: the split, the scheduler, stages, and streaming text."""

import hashlib
import json
import random
import shutil

import numpy as np
import pytest

from applications.chat import PAGE
from mlxcluster.errors import InputError
from mlxcluster.lm import Tokenizer, find_model
from mlxcluster.lm.history import room_for
from mlxcluster.lm.sizes import Sizes, measure
from mlxcluster.lm.stage import Change, Piece, Stage
from mlxcluster.serve.http.transcript import Transcript
from mlxcluster.serve.jobs import Job
from mlxcluster.serve.plan import Offer, make_plan
from mlxcluster.serve.scheduler import PROMPT_CHUNK_TOKENS, Scheduler
from tests.support import needs_mlx, tiny_models
from tests.support.language_models import PROMPT, with_transformers

GB = 2**30
SIZES = Sizes(ends_bytes=int(2 * GB), block_bytes=[int(GB)] * 10, token_bytes=[0] * 10)


def offers(*free_gb, machines="abcd"):
    return [
        Offer(f"rank {i}", "mlx", "gpu", machines[i], int(gb * GB), None)
        for i, gb in enumerate(free_gb)
    ]


def test_layers_go_by_memory():
    def counts(some):
        return [len(share.blocks) for share in make_plan(some, SIZES, "mp", 1).shares]

    assert counts(offers(16, 16)) == [4, 6]
    assert counts(offers(8, 16, 24)) == [0, 4, 6]
    assert counts(offers(32, 32, 16, machines="aab")) == [2, 4, 4]
    assert make_plan(offers(32, 0.5, 32), SIZES, "mp", 1).replicas == [[0, 2]]
    with pytest.raises(InputError, match=r"rank 1 would need 12 GB .* has 7\.2 GB.*--parallel mp"):
        make_plan(offers(16, 8), SIZES, "dp", 1)
    with pytest.raises(InputError, match="add a node"):
        counts(offers(6, 6))


def test_unequal_blocks_are_cut_where_they_fit():
    sizes = Sizes(ends_bytes=0, block_bytes=[7 * GB, *[GB] * 7], token_bytes=[0] * 8)
    plan = make_plan(offers(8, 8), sizes, "mp", 1)
    assert [share.blocks for share in plan.shares] == [range(1), range(1, 8)]


@pytest.mark.parametrize("family", ["llama", "qwen2", "gpt2", "lfm2"])
def test_sizes_are_those_of_the_loaded_model(tiny, family):
    sizes = measure(find_model(str(tiny(family))), "bfloat16")
    parameters = with_transformers(tiny(family)).num_parameters()
    assert sizes.ends_bytes + sum(sizes.block_bytes) == 2 * parameters


@pytest.mark.parametrize("seed", range(20))
def test_any_traffic_leaves_each_sequence_its_own_tokens_within_the_cache(seed):
    """Lists of tokens stand in for the stages' caches."""
    draw, stages = random.Random(seed), 1 + seed % 3
    scheduler, caches, under_way, unfinished = Scheduler(4, 1024, stages), {}, [], set()

    def client_of(job):
        return "aaaaabc"[job % 7] if seed % 2 else "a"

    stem = [draw.randrange(9) for _ in range(600)]
    for step in range(2000):
        if step < 200 and draw.random() < 0.3:
            prompt = stem[: draw.randrange(600)] + [draw.randrange(9)] * draw.randint(1, 70)
            job = Job(step, prompt, len(prompt), draw.randint(1, 9), (), step % 4 > 0)
            scheduler.add(job._replace(client=client_of(step), scope=client_of(step)))
            unfinished.add(step)
        if unfinished and draw.random() < 0.05:
            scheduler.remove(unfinished.pop())
        while len(under_way) < stages and (batch := scheduler.next_batch()):
            under_way.append(batch)
            assert len(batch.tokens) <= PROMPT_CHUNK_TOKENS + 4 and len(scheduler.running) <= 4
            for sequence, source, length in batch.changes:
                if source is None:
                    caches.pop(sequence, None)
                else:
                    assert (source % 4 > 0) == (sequence % 4 > 0)
                    assert client_of(source) == client_of(sequence)
                    caches[sequence] = caches[source][:length]
            tokens = iter(batch.tokens)
            for sequence, start, count, predicts, _ in batch.pieces:
                cache = caches.setdefault(sequence, [])
                assert len(cache) == start
                cache += [next(tokens) for _ in range(count)]
                assert predicts == (cache == scheduler.running[sequence].tokens)
            assert sum(room_for(len(cache)) for cache in caches.values()) <= 1024
        for piece in under_way.pop(0).pieces if under_way else ():
            if piece.predicts and (running := scheduler.running.get(piece.sequence)):
                running.tokens.append(draw.randrange(9))
                if running.written == running.job.max_tokens:
                    scheduler.remove(piece.sequence)
                    unfinished.remove(piece.sequence)
    assert not (unfinished or scheduler.running or scheduler.waiting)


def run_batch(scheduler):
    """Gives the jobs that wrote a token."""
    writers = [piece.sequence for piece in scheduler.next_batch().pieces if piece.predicts]
    for job in writers:
        scheduler.running[job].tokens.append(0)
        if scheduler.running[job].written == scheduler.running[job].job.max_tokens:
            scheduler.remove(job)
    return writers


@pytest.mark.parametrize(
    ("jobs", "prompt_tokens", "max_tokens"),
    [(60, 5, 500), (2, 5, 8000), (2, 8000, 5)],
    ids=["every slot", "all the cache", "long prompts"],
)
def test_a_newcomer_writes_in_the_next_batch_whatever_another_has_taken(
    jobs, prompt_tokens, max_tokens
):
    scheduler = Scheduler(16, 16384, stages=1)
    for job in range(jobs):
        scheduler.add(Job(job, [job] * prompt_tokens, prompt_tokens, max_tokens, (), client="a"))
    run_batch(scheduler)
    scheduler.add(Job(100, [1] * 100, 100, 1000, (), client="b"))
    assert 100 in run_batch(scheduler)


def test_clients_take_turns_at_a_single_slot():
    scheduler = Scheduler(1, 4096, stages=1)
    for job, client in enumerate("aaaabbc"):
        scheduler.add(Job(job, [1], 1, 1, (), client=client))
    assert "".join("aaaabbc"[run_batch(scheduler)[0]] for _ in range(7)) == "abcabaa"


def test_requests_are_spread_over_the_pipeline():
    scheduler = Scheduler(16, 4096, stages=3)
    for job in range(6):
        scheduler.add(Job(job, [1, 2], 2, 5, ()))
    assert [len(scheduler.next_batch().pieces) for _ in range(3)] == [2, 2, 2]


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.15)])
def test_a_stage_goes_on_from_a_copied_prefix(xp, tiny, dtype, tolerance):
    import torch

    stage = Stage(find_model(str(tiny("llama"))), xp, dtype, range(2), ends=True)

    def logits(tokens, piece, *changes):
        hidden = stage.run(stage.embed(tokens, [piece]), [piece], changes)
        return stage.xp.to_host(stage.xp.astype(stage.logits(hidden), "float32"))

    logits([*PROMPT[:3], 9, 9], Piece(0, 0, 5, True, True))
    ours = [
        logits(PROMPT[3:6], Piece(1, 3, 3, True, True), Change(1, 0, 3), Change(0)),
        logits(PROMPT[6:], Piece(1, 6, 1, True, True)),
    ]
    theirs = with_transformers(tiny("llama"))(torch.tensor([PROMPT])).logits[0, 3:].detach()
    np.testing.assert_allclose(np.concatenate(ours), theirs, atol=tolerance)


def test_a_stage_holds_only_its_own_weights(xp, tmp_path):
    tiny_models.build(
        "llama", tmp_path, hidden_size=256, intermediate_size=512, num_hidden_layers=4
    )
    source = find_model(str(tmp_path))
    if xp.name == "mlx":
        import mlx.core as mx

        before = mx.get_active_memory()
        stage = Stage(source, xp, "float32", range(1, 2), ends=False)
        stage.run(stage.xp.zeros((1, 256)), [Piece(0, 0, 1, True, True)], [])
        stage.forget_all()
        assert (
            0.99
            < (mx.get_active_memory() - before) / measure(source, "float32").block_bytes[1]
            < 1.1
        )
    else:
        stage = Stage(source, xp, "float32", range(1, 2), ends=False)
        for name in ("lm_head", "model.embed_tokens", "model.layers.0.mlp.up_proj"):
            assert stage.network.weight(f"{name}.weight").untyped_storage().nbytes() == 4


@needs_mlx
def test_a_quantized_model_is_served_as_mlx_lm_runs_it(tiny, tmp_path):
    import mlx.core as mx
    import mlx_lm

    from mlxcluster.arrays import load_backend

    xp, folder = load_backend("mlx", "cpu"), tmp_path / "quantized"
    mlx_lm.convert(str(tiny("qwen2")), str(folder), quantize=True, q_group_size=32, dtype="float32")
    source, pieces = find_model(str(folder)), [Piece(0, 0, len(PROMPT), True, True)]
    first, second = (Stage(source, xp, "float32", range(i, i + 1), ends=not i) for i in (0, 1))
    hidden = second.run(first.run(first.embed(PROMPT, pieces), pieces, []), pieces, [])
    rope = source.config["rope_parameters"]  # mlx-lm looks for these keys only at the top.
    theirs = mlx_lm.load(str(folder), model_config=rope)[0](mx.array([PROMPT]))[0]
    np.testing.assert_allclose(first.logits(hidden), theirs, atol=1e-3)


def test_a_variant_that_our_mixers_would_get_wrong_is_refused(xp, tiny, tmp_path):
    config = shutil.copytree(tiny("gpt2"), tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"scale_attn_weights": False}))
    with pytest.raises(InputError, match="sets scale_attn_weights"):
        Stage(find_model(str(config.parent)), xp, "float32", range(2), ends=True)


@pytest.fixture(scope="module", params=["bytes", "sentencepiece"])
def tokenizer(request, tiny, tmp_path_factory):
    folder = tiny("llama")
    if request.param == "sentencepiece":  # Spaces belong to words, and the first is dropped.
        from transformers import LlamaTokenizer

        folder = shutil.copytree(folder, tmp_path_factory.mktemp("pieces") / "model")
        pieces = ["<unk>", "<s>", "</s>", *(f"<0x{i:02X}>" for i in range(256)), *"▁ab", "▁a"]
        vocabulary = {piece: i for i, piece in enumerate(pieces)}
        LlamaTokenizer(vocab=vocabulary, merges=[("▁", "a")]).save_pretrained(folder)
    return Tokenizer(find_model(str(folder)))


def test_text_streams_in_whole_characters_up_to_the_first_stop(tokenizer):
    draw, alphabet = random.Random(0), ["a", "b", " a", "é", "語", "🙂", "\n"]
    for _ in range(150):
        text = "b" + "".join(draw.choices(alphabet, k=12))
        stops = ["".join(draw.choices(alphabet, k=2))]
        tokens = tokenizer.encode_text(f"a{text}")
        transcript, shown = Transcript(tokenizer, stops, before=tokens[:1]), ""
        for i, token in enumerate(tokens[1:], 2):
            if not transcript.stopped:
                shown += transcript.add(token, is_last=i == len(tokens))
        assert shown == text.partition(stops[0])[0]
        assert b"".join(map(tokenizer.token_bytes, tokens[1:])) == text.encode()


def test_the_built_page_is_that_of_its_source():
    source = PAGE.with_name("page")
    modules = sorted((source / "src").iterdir(), key=lambda path: path.name)
    files = [source / "index.html", source / "package-lock.json", *modules]
    text = "".join(file.read_text("utf-8") for file in files)
    built = (PAGE / "source.sha256").read_text()
    assert hashlib.sha256(text.encode()).hexdigest() == built, f"Run npm run build in {source}."
