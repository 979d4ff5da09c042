"""Attention over sequences so long that MLX makes their scores again in the backward pass."""

import numpy as np
import pytest

from tests.support import needs_mlx

pytestmark = [needs_mlx, pytest.mark.parametrize("xp", ["mlx", "mlx-as-gpu"], indirect=True)]


def gradient(xp, f, **hosts):
    _, grads = xp.value_and_grad(
        lambda given: (xp.sum(f(**given)), {}), {name: xp.asarray(x) for name, x in hosts.items()}
    )
    return {name: xp.to_host(x) for name, x in grads.items()}


def noise(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, np.float32)


@pytest.mark.parametrize(("queries", "keys"), [(513, 513), (640, 640), (530, 600)])
def test_the_gradient_is_torchs(xp, queries, keys):
    torch = pytest.importorskip("torch")
    q, (k, v), weights = noise(2, 4, queries, 8), noise(2, 2, 2, keys, 8), noise(4, queries, 8)
    theirs = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in (q, k, v)]
    visible = torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries)
    mixed = torch.nn.functional.scaled_dot_product_attention(*theirs, visible, enable_gqa=True)
    (mixed * torch.tensor(weights)).sum().backward()

    def weighted(q, k, v):
        return xp.attention(q, k, v) * xp.asarray(weights)

    ours = gradient(xp, weighted, q=q, k=k, v=v)
    for name, expected in zip("qkv", theirs, strict=True):
        np.testing.assert_allclose(ours[name], expected.grad, atol=2e-5)


def test_a_further_layer_holds_far_less_than_its_scores(xp):
    import mlx.core as mx

    length = 1024

    def peak(layers):
        def stack(x):
            for _ in range(layers):
                x = x + xp.attention(x, x, x)
            return x

        mx.reset_peak_memory()
        gradient(xp, stack, x=noise(1, 1, length, 8))
        return mx.get_peak_memory()

    unmasked_scores = 4 * length**2 / 2
    # MLX prepares the masks of a few layers ahead, so both stacks are deeper than that.
    assert (peak(20) - peak(12)) / 8 < unmasked_scores / 4


def test_a_long_rows_scores_never_exist_all_at_once(xp):
    import mlx.core as mx

    length = 4096
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    gradient(xp, lambda x: xp.attention(x, x, x) ** 2, x=noise(1, 1, length, 8))
    assert mx.get_peak_memory() - before < 0.75 * 4 * length**2
