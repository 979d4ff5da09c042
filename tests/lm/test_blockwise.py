import numpy as np
import pytest

from mlxcluster.arrays import streamed
from mlxcluster.lm import find_model
from mlxcluster.lm.backend import load_model
from mlxcluster.lm.blockwise import answer_losses
from mlxcluster.lm.stage import Stage
from mlxcluster.lm.weight_mapping import block_of
from tests.support.architectures import VOCABULARY
from tests.support.language_models import COMPLETIONS, PROMPT, torch_log_probs, with_transformers

PAIRS = [(PROMPT, completion) for completion in COMPLETIONS]


@pytest.mark.sampled
@pytest.mark.parametrize("family", ["gpt2", "phi", "gemma4"])
def test_losses_are_transformers_with_few_weights_loaded_at_a_time(tiny, xp, family, monkeypatch):
    """With learned positions, a head with a bias, and an embedding for each block."""
    monkeypatch.setattr(streamed, "CHUNK_ELEMENTS", 2000)
    model = load_model(find_model(str(tiny(family))), xp, "float32", frozen=False)
    loads, load_weights = [], model.load_weights
    model.load_weights = lambda names: load_weights(loads.append(list(names)) or loads[-1])
    [found] = answer_losses(model, xp, PAIRS)
    expected = torch_log_probs(with_transformers(tiny(family))).detach()
    np.testing.assert_allclose(-found, expected, atol=2e-4)
    assert not any(model.shapes[name][0] == VOCABULARY for names in loads for name in names)
    at_once = max(len(set(map(block_of, names))) for names in loads)
    assert at_once == 1 or family == "gemma4"  # Its blocks share keys.


def test_a_model_that_cannot_be_cut_is_scored_whole(tiny, xp, monkeypatch):
    monkeypatch.setattr(Stage, "_discover", lambda stage: stage.keep_whole(can_cut=False))
    model = load_model(find_model(str(tiny("llama"))), xp, "float32", frozen=False)
    expected = torch_log_probs(with_transformers(tiny("llama"))).detach()
    np.testing.assert_allclose(-answer_losses(model, xp, PAIRS)[0], expected, atol=2e-4)
