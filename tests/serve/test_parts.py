"""The parts that need no server: the split and streaming text."""

import hashlib
import random
import shutil

import pytest

from applications.chat import PAGE
from mlxcluster.arrays import load_backend
from mlxcluster.errors import InputError
from mlxcluster.lm import Tokenizer, find_model
from mlxcluster.lm.predictor import Predictor
from mlxcluster.lm.replies import text_of
from mlxcluster.lm.sizes import Part, Sizes, measure
from mlxcluster.serve.http.transcript import Transcript
from mlxcluster.serve.plan import Offer, make_plan, roomiest_plan
from tests.support.language_models import with_transformers

GB = 2**30


def sizes_of(ends_gb, *blocks_gb):
    blocks = [Part(range(i, i + 1), {}, gb * GB) for i, gb in enumerate(blocks_gb)]
    return Sizes(Part(range(0), {}, ends_gb * GB), blocks)


SIZES = sizes_of(2, *[1] * 10)


def offers(*free_gb, machines="abcd"):
    return [
        Offer(f"rank {i}", "mlx", "gpu", machines[i], int(gb * GB), None)
        for i, gb in enumerate(free_gb)
    ]


def test_layers_go_by_memory():
    def counts(some):
        return [len(share.blocks) for share in make_plan(some, SIZES, "mp", 1, 1).shares]

    assert counts(offers(16, 16)) == [4, 6]
    assert counts(offers(8, 16, 24)) == [0, 4, 6]
    assert counts(offers(32, 32, 16, machines="aab")) == [2, 4, 4]
    on_metal, on_mps, other = offers(32, 32, 16, machines="aab")
    assert counts([on_metal, on_mps._replace(device="mps"), other]) == [2, 4, 4]
    assert make_plan(offers(32, 0.5, 32), SIZES, "mp", 1, 1).replicas == [[0, 2]]
    with pytest.raises(InputError, match=r"rank 1 would need 12 GB .* has 7\.2 GB.*--parallel mp"):
        make_plan(offers(16, 8), SIZES, "dp", 1, 1)
    with pytest.raises(InputError, match="add a node"):
        counts(offers(6, 6))


def test_the_cache_takes_at_most_half_of_the_spare_memory_but_never_less_than_its_least():
    sizes = Sizes(Part(range(0), {}, 0), [Part(range(1), {}, 8 * GB, token_bytes=1 << 17)])

    def cache_tokens(free_gb):
        return roomiest_plan(offers(free_gb), sizes, "mp", (16384, 131072), 16).cache_tokens

    assert cache_tokens(64) == 131072 and cache_tokens(13) == 16384
    assert 3 * GB < cache_tokens(24) * (1 << 17) < (0.9 * 24 - 8) / 2 * GB


def test_a_gpu_is_charged_for_the_padding_of_its_rows():
    sizes = Sizes(Part(range(0), {}, 0), [Part(range(1), {}, 0, token_bytes=1 << 17)])
    [gpu] = offers(2.5)
    assert make_plan([gpu._replace(device="cpu")], sizes, "mp", 16384, 16).replicas == [[0]]
    with pytest.raises(InputError, match="does not fit"):
        make_plan([gpu], sizes, "mp", 16384, 16)


def test_unequal_blocks_are_cut_where_they_fit():
    sizes = sizes_of(0, 7, *[1] * 7)
    plan = make_plan(offers(8, 8), sizes, "mp", 1, 1)
    assert [share.blocks for share in plan.shares] == [range(1), range(1, 8)]


def test_layers_that_share_their_keys_stay_on_one_rank(tiny):
    sizes = measure(find_model(str(tiny("gemma4"))), "float32")
    shares = make_plan(offers(1, 1, 1, 1), sizes, "mp", 64, 1).shares
    assert any(set(sizes.units[-1].blocks) <= set(share.blocks) for share in shares)
    assert len(sizes.units[-1].blocks) > 2


@pytest.mark.parametrize("family", ["llama", "gemma4"])  # Gemma 4's blocks read the embeddings.
def test_a_later_stage_is_charged_for_all_that_it_loads(tiny, family):
    source = find_model(str(tiny(family)))
    plan = make_plan(offers(1, 9), measure(source, "float32"), "mp", 1, 1)
    blocks = plan.shares[1].blocks
    stage = Predictor(source, load_backend("torch", "cpu"), "float32", blocks, ends=False).stage
    loaded = [x for x in stage.model.library.parameters() if not x.isnan().any()]
    assert blocks and plan.weight_bytes(1) == pytest.approx(sum(x.nbytes for x in loaded), abs=64)


@pytest.mark.parametrize("family", ["llama", "qwen2", "gpt2", "lfm2", "qwen3_5", "gpt_oss"])
def test_sizes_are_those_of_the_loaded_model(tiny, family):
    sizes = measure(find_model(str(tiny(family))), "bfloat16")
    parameters = with_transformers(tiny(family)).num_parameters()
    assert sizes.weight_bytes == 2 * parameters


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
                shown += text_of(transcript.add(token, is_last=i == len(tokens)), "content")
        assert shown == text.partition(stops[0])[0]
        assert b"".join(map(tokenizer.token_bytes, tokens[1:])) == text.encode()


def test_the_built_page_is_that_of_its_source():
    source = PAGE.with_name("page")
    modules = sorted((source / "src").iterdir(), key=lambda path: path.name)
    files = [source / "index.html", source / "package-lock.json", *modules]
    text = "".join(file.read_text("utf-8") for file in files)
    built = (PAGE / "source.sha256").read_text()
    assert hashlib.sha256(text.encode()).hexdigest() == built, f"Run npm run build in {source}."
