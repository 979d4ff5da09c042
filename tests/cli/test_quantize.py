"""--quantize, from training to the commands that open its checkpoint."""

import numpy as np
import pytest

from mlxcluster.arrays import load_backend
from mlxcluster.lm import find_model, load_predictor
from mlxcluster.serve.model import describe
from mlxcluster.serve.settings import ServeSettings
from tests.support import needs_mlx, tiny_models
from tests.support.language_models import COMPLETIONS, PROMPT, mlx_log_probs
from tests.support.runs import read

SFT = "train --algo sft --data posts.jsonl --dtype fp32 --device cpu --out run"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny_models.build("qwen3", tmp_path_factory.mktemp("base"), style="hub", hidden_size=64)


def test_a_checkpoint_keeps_the_base_that_it_was_trained_on(cli, base):
    cli.train(f"--model {base} --quantize 4 --steps 1").ok()
    cli.resume("run --steps 2 --quantize 8").fails(2, "cannot change --quantize from 4 to 8")
    cli.resume("run --steps 2").ok()

    line = "generate run --prompt Hi --max-tokens 12"
    default, same, other = (
        cli.command(f"{line} {flag}").ok().out for flag in ("", "--quantize 4", "--quantize none")
    )
    assert default == same != other
    for flag, bits in ((None, 4), ("8", 8), ("none", None)):
        assert describe(ServeSettings(model="run", quantize=flag)).source.quantize == bits

    def evaluated(flags):
        cli.command(f"eval summarization --checkpoint-dir run --no-judge {flags}").ok()
        return [row["generated"] for row in read(f"{flags.split()[-1]}/rollouts.json")]

    packed = evaluated("--base-model-only --out a")
    assert packed == evaluated("--base-model-only --quantize 4 --out b")
    assert packed != evaluated("--base-model-only --quantize none --out c")


@needs_mlx
def test_its_adapter_loads_in_mlx_lm_on_the_converted_base(cli, base):
    from mlx_lm import convert, load

    cli.command(f"{SFT} --model {base} --quantize 4 --backend torch --lr 0.01 --steps 2").ok()
    convert(str(base), "converted", quantize=True)
    source = find_model("run")
    ours = load_predictor(source, load_backend("torch", "cpu"), "float32")
    expected = mlx_log_probs(load("converted", adapter_path=str(source.adapter))[0])
    np.testing.assert_allclose(ours.score(PROMPT, COMPLETIONS), expected, atol=1e-4)
    cli.train("--model converted --quantize 8 --out other").fails(2, "already quantized")


def test_what_cannot_be_quantized_is_refused(cli, base):
    cli.train("--quantize 3").fails(2, "--quantize must be one of 4, 8, none")
    cli.train("--quantize 4 --lora-rank 0").fails(2, "--quantize needs LoRA")
    sharded = f"{SFT} --model {base} --quantize 4 --parallel fsdp"
    cli.command(sharded).fails(2, "--parallel pipeline")
