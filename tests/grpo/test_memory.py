"""A rank that is short of memory takes less at once, and comes to the same result."""

import numpy as np
import pytest

from mlxcluster.arrays import load_backend
from mlxcluster.arrays.random import Stream
from mlxcluster.errors import OutOfMemory
from mlxcluster.lm import Sampling
from mlxcluster.lm.datum import Datum
from mlxcluster.rl.rollouts import Rollouts
from mlxcluster.training.sampler import Draw
from tests.grpo.parts import objective_of, workload_of
from tests.support import needs_kernels, needs_mlx, tiny_models
from tests.support.backends import backend_named
from tests.support.language_models import load, nudged, our_grads, relative_error

PROMPT, COMPLETIONS = list(range(40, 140)), [list(range(g, g + 60)) for g in range(8)]


def watch(model, name, size_of, most=None):
    """The sizes of a method's calls. Above `most`, more is allocated than can exist."""
    method, sizes = getattr(model, name), []

    def watched(*arguments):
        sizes.append(size_of(*arguments))
        if most is not None and sizes[-1] > most:
            # On a CPU, MLX crashes instead of raising.
            (model.xp.zeros if model.xp.name == "torch" else np.zeros)((1 << 28, 1 << 28))
        return method(*arguments)

    setattr(model, name, watched)
    return sizes


def learning(tiny, xp, most=None, prompt=PROMPT, **settings):
    model, initial = load(tiny("llama"), xp)
    objective = objective_of(model, initial, tiny("llama"), 60, kl_beta=0.1, **settings)

    def rows(params, data, loss, temperature, micro_batch, in_flight):
        return micro_batch - 0.5 * model.recomputes

    def gradient():
        batch = [Rollouts(prompt, COMPLETIONS, [1.0, -1.0] * 4)]
        sums = objective.gradient_sums(nudged(xp, initial), batch)
        return {name: xp.to_host(x) for name, x in sums.grads.items()}

    return gradient, watch(model, "forward_backward", rows, most)


def test_less_room_means_fewer_rows_and_then_recomputation(tiny, xp):
    runs = [learning(tiny, xp, room=room) for room in (1e12, 8e6, 1e6)]
    expected, *others = (gradient() for gradient, _ in runs)
    assert all(relative_error(found, expected) < 1e-5 for found in others)
    [most], [fewer], [least] = (sizes for _, sizes in runs)
    assert most == 8 > fewer > 1 > least


def peak_on_mlx(tiny, **options):
    import mlx.core as mx

    gradient, sizes = learning(tiny, load_backend("mlx", "cpu"), **options)
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    gradient()
    return mx.get_peak_memory() - before, sizes[0]


@needs_mlx
def test_the_estimate_bounds_what_mlx_allocates(tiny):
    found = {room: peak_on_mlx(tiny, room=room) for room in (40e6, 8e6)}
    assert all(room / 8 < peak < room for room, (peak, _) in found.items()), found
    assert found[40e6][1] > found[8e6][1]


@needs_mlx
def test_a_long_prompt_is_not_charged_for_scores_that_are_not_kept(tiny):
    peak, rows = peak_on_mlx(tiny, prompt=PROMPT * 30, room=300e6)
    assert peak < 300e6
    assert rows > 1


@needs_mlx
@needs_kernels
def test_mlx_copies_its_weights_for_the_kernels_only_where_there_is_room(tiny):
    for room, is_copied in [(5e5, True), (4e4, False)]:
        model, _ = load(tiny("llama", "bfloat16"), load_backend("mlx", "cpu"))
        model.predictor.copy_weights(room)
        assert bool(model.predictor.decoder().kernels) == is_copied


def test_running_out_halves_the_micro_batch_for_good(tiny, xp):
    expected = learning(tiny, xp)[0]()
    gradient, sizes = learning(tiny, xp, most=0.5)
    assert relative_error(gradient(), expected) < 1e-5
    gradient()
    assert sizes == [8, 4, 2, 1, 0.5, 0.5]
    with pytest.raises(OutOfMemory, match="on a single sequence"):
        learning(tiny, xp, most=0)[0]()


def test_running_out_while_sampling_changes_no_completion(tiny, xp):
    workload, params = workload_of(tiny("llama"), xp)
    draws = [Draw(0, 0), Draw(1, 1)]
    _, expected = workload.collect(params, 1, draws)
    sizes = watch(
        workload._model.predictor, "generate", lambda _, rows, __: sum(map(len, rows)), most=5
    )
    assert workload.collect(params, 1, draws)[1] == expected
    assert sizes[-4:] == [4] * 4


@needs_mlx
def test_the_estimate_bounds_a_long_row_and_grows_with_its_length_alone(tiny):
    import mlx.core as mx

    model, params = load(tiny("llama"), load_backend("mlx", "cpu"))
    stage = objective_of(model, params, tiny("llama"), 1).budget._rooms[0].footprint
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    our_grads(model, params, [Datum(PROMPT * 20, [True] * 2000)])
    assert mx.get_peak_memory() - before < stage.learning(0, 1, 2000, False)
    assert stage.learning(0, 1, 8000, False) <= 4 * stage.learning(0, 1, 2000, False)


@needs_mlx
def test_recomputing_makes_the_logits_of_a_head_that_trains_in_chunks(tmp_path):
    import mlx.core as mx

    folder = tiny_models.build("llama", tmp_path, vocab_size=4096, max_position_embeddings=1024)
    model, params = load(folder, load_backend("mlx", "cpu"), lora_rank=0)
    stage = objective_of(model, params, folder, 1, lora_rank=0).budget._rooms[0].footprint
    data, grads, peaks = [Datum(PROMPT * 8, [i % 9 > 0 for i in range(800)])], [], []
    for model.recomputes in (False, True):
        mx.reset_peak_memory()
        before = mx.get_active_memory()
        grads.append(our_grads(model, params, data, lambda x: x.sum() * x[::3].sum()))
        peaks.append(mx.get_peak_memory() - before)
    assert relative_error(*grads) < 1e-5
    assert peaks[1] < stage.learning(0, 1, 800, True) < peaks[0]


@needs_mlx
def test_the_estimate_bounds_a_gpus_sampling_where_each_row_holds_its_prompt(tmp_path):
    import mlx.core as mx

    sizes = {"num_hidden_layers": 12, "hidden_size": 64, "max_position_embeddings": 512}
    folder = tiny_models.build("llama", tmp_path, **sizes)
    model, initial = load(folder, backend_named("mlx-as-gpu"))
    [room] = objective_of(model, initial, folder, 3).budget._rooms
    (predictor := model.at(initial)).copy_weights(0)
    mx.synchronize()
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    predictor.generate([PROMPT], [[Stream(g) for g in range(32)]], Sampling(3, ()))
    assert 0.5 < (mx.get_peak_memory() - before) / room.footprint.sampling(1, 100, 32, 3) < 1
