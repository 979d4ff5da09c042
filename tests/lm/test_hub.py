"""The real hub client against a stand-in on loopback. A rank fetches only the shards it reads."""

import contextlib
import json
import shutil
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
from huggingface_hub import constants, hf_api
from safetensors.numpy import load_file, save_file

from mlxcluster.arrays.files import sha256_of
from mlxcluster.errors import FileUnavailable, InputError
from mlxcluster.lm import find_model, hub, load_predictor
from mlxcluster.lm.fingerprint import matches
from mlxcluster.lm.model_files import ModelFiles
from mlxcluster.lm.sizes import measure
from tests.support import needs_mlx, tiny_models
from tests.support.hub import COMMIT, serving

NAME = "owner/small"
UNWANTED = ["pytorch_model.bin", "modeling.py", "onnx/config.json", "trainer_state.json"]
EMBEDDING = "model.embed_tokens.weight"


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """`publish(folder)` puts it on a hub that lists no tree, and gives that server."""

    def body_at(path):
        if path.startswith(f"/api/models/{NAME}"):
            listed = [*(file.name for file in server.folder.iterdir()), *UNWANTED]
            siblings = [{"rfilename": name} for name in listed]
            return json.dumps({"id": NAME, "sha": COMMIT, "siblings": siblings})
        file = server.folder / path.removeprefix(f"/{NAME}/resolve/").partition("/")[2]
        return file.read_bytes() if file.name not in server.withheld else None

    def publish(folder):
        server.folder, server.withheld = Path(folder), set()
        return server

    with serving(body_at) as (server, endpoint):
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(hf_api.api, "endpoint", endpoint)
        yield publish


@contextlib.contextmanager
def offline():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        yield


def held(source):
    return sorted(x.stem.removeprefix("model-") for x in source.folder.glob("*.safetensors"))


def test_a_mirror_serves_a_model_even_after_a_broken_download(publish, tiny):
    server = publish(tiny("llama"))
    server.withheld = {"tokenizer.json"}
    with pytest.raises(InputError, match="no folder here, and the hub did not serve it"):
        find_model(NAME)
    server.withheld = set()
    own = sorted(x.name for x in tiny("llama").iterdir())
    assert sorted(x.name for x in find_model(NAME).fetch_all().iterdir()) == own
    with offline():
        assert find_model(NAME).fingerprint == sha256_of(tiny("llama") / "model.safetensors")[:16]


@pytest.mark.parametrize("has_ranges", [True, False])
def test_describing_a_model_fetches_no_shard(publish, tiny, tmp_path, has_ranges):
    folder = tiny_models.sharded(tiny("llama"), tmp_path / "model")
    publish(folder).has_ranges = has_ranges
    remote, local = find_model(NAME), find_model(str(folder))
    assert measure(remote, "float32") == measure(local, "float32")
    assert remote.fingerprint == local.fingerprint
    assert held(remote) == []


def quantized(folder, out):
    import mlx_lm

    mlx_lm.convert(str(folder), str(out), quantize=True, q_group_size=32)
    return out


@pytest.mark.parametrize("kind", ["buffers", pytest.param("quantized", marks=needs_mlx)])
def test_a_stage_fetches_its_own_shards_and_later_others(publish, tiny, tmp_path, xp, kind):
    whole = tiny("deepseek_v3") if kind == "buffers" else quantized(tiny("llama"), tmp_path / "q")
    publish(tiny_models.sharded(whole, tmp_path / "model"))
    source, x = find_model(NAME), np.random.default_rng(0).normal(size=(3, 1))
    x = xp.asarray(np.tile(x, source.config["hidden_size"]).astype("float32"))

    def output(source, block):
        stage = load_predictor(source, xp, "float32", range(block, block + 1), ends=False).stage
        return xp.to_host(stage.forward([[1, 2, 3]], x)[0])

    expected = output(find_model(str(whole)), 1)
    np.testing.assert_array_equal(output(source, 1), expected)
    assert np.isfinite(expected).all()
    assert held(source) == ["1"]
    with offline():
        np.testing.assert_array_equal(output(find_model(NAME), 1), expected)
        with pytest.raises(FileUnavailable, match=r"needs owner/small's model-0\.safetensors"):
            output(find_model(NAME), 0)
    output(source, 0)
    assert held(source) == ["0", "1"]


def test_a_cache_that_another_program_filled_works_offline_if_it_is_whole(publish, tiny, tmp_path):
    folder = tiny_models.sharded(tiny("llama"), tmp_path / "model")
    publish(folder)
    paths = {x.name: huggingface_hub.hf_hub_download(NAME, x.name) for x in folder.iterdir()}
    with offline():
        assert find_model(NAME).fingerprint == find_model(str(folder)).fingerprint
        Path(paths["model-1.safetensors"]).unlink()
        with pytest.raises(InputError, match=r"model-1\.safetensors is not in the cache"):
            find_model(NAME)


def test_a_shard_is_checked_against_the_hubs_hash(publish, tiny, tmp_path):
    folder = shutil.copytree(tiny("llama"), tmp_path / "model")
    publish(folder)
    [shard], right = find_model(NAME).shards, (folder / "model.safetensors").read_bytes()
    (folder / "model.safetensors").write_bytes(wrong := right[:-4] + bytes(4))
    with pytest.raises(FileUnavailable, match="arrived damaged"):
        shard.fetch()
    (folder / "model.safetensors").write_bytes(right)
    assert shard.fetch().read_bytes() == right
    shard.path.write_bytes(wrong)
    with pytest.raises(InputError, match="differs from the hub's file"):
        shard.fetch()
    assert shard.path.read_bytes() == wrong


@pytest.mark.parametrize("changed_row", [None, -1, 0])
def test_a_stored_head_is_compared_without_its_shard(publish, tmp_path, monkeypatch, changed_row):
    monkeypatch.setattr(hub, "SAMPLE_BYTES", 256)
    base = tiny_models.build("llama", tmp_path / "base", tie_word_embeddings=True)
    tensors = load_file(base / "model.safetensors")
    tensors["lm_head.weight"] = tensors[EMBEDDING].copy()
    if changed_row is not None:
        tensors["lm_head.weight"][changed_row] += 1
    save_file(tensors, base / "model.safetensors")
    publish(tiny_models.sharded(base, tmp_path / "model"))
    files = ModelFiles(find_model(NAME))
    assert (files.head is not None, held(files.source)) == (changed_row == -1, [])
    if changed_row == 0:  # The sample missed it.
        with pytest.raises(InputError, match="differs from its embedding"):
            files.read(EMBEDDING)
        files = ModelFiles(find_model(NAME))
        assert files.head
    np.testing.assert_array_equal(files.read(EMBEDDING), tensors[EMBEDDING])


def test_a_run_and_an_evaluation_of_format_1_resume_on_a_sharded_model(cli, tiny, tmp_path):
    folder = tiny_models.sharded(tiny("llama"), tmp_path / "model")
    flags = f"--model {folder} --backend torch"
    cli.train(f"{flags} --steps 1").ok()
    manifest = Path("run/latest/manifest.json")
    stored = json.loads(manifest.read_text())
    of_all_bytes = sha256_of(*sorted(folder.glob("*.safetensors")))[:16]
    assert not matches("0" * 16, find_model(str(folder)).fingerprint)
    stored["fingerprints"]["the model"] = of_all_bytes
    manifest.write_text(json.dumps(stored))
    cli.command("train --resume-checkpoint run --steps 2").ok()

    evaluate = "eval reward --checkpoint-dir run --backend torch --num-examples 1 --out scored"
    cli.command(evaluate).ok()
    identity, adapters = Path("scored/evaluation.json"), Path("run/latest/adapters")
    files = [file for x in (folder, adapters) for file in sorted(x.glob("*.safetensors"))]
    stored = json.loads(identity.read_text())
    identity.write_text(json.dumps(stored | {"model": of_all_bytes}))
    cli.command(evaluate).fails(2, "another model")
    identity.write_text(json.dumps(stored | {"model": sha256_of(*files)[:16]}))
    cli.command(evaluate).ok()


def test_a_dry_run_fetches_no_shard(cli, publish, tiny, tmp_path):
    publish(tiny_models.sharded(tiny("llama"), tmp_path / "model"))
    cli.train(f"--model {NAME} --dry-run").ok()
    assert held(find_model(NAME)) == []
