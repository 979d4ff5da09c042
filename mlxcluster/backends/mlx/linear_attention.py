"""Our delta rule in place of mlx-lm's loop over tokens. Its Metal kernel stays for inference."""

from typing import Any

from mlxcluster.arrays import Array
from mlxcluster.backends.mlx.setup import mx, nn
from mlxcluster.lm.delta_rule import DeltaRule
from mlxcluster.lm.linear_attention import replace


def hook(library: Any) -> bool:
    """Gives whether the model has such layers."""
    return replace(library.modules(), "gated_delta_update", gated_delta_update)


def gated_delta_update(
    rule: DeltaRule,
    q: Array,
    k: Array,
    v: Array,
    a: Array,
    b: Array,
    A_log: Array,
    dt_bias: Array,
    state: Array | None = None,
    mask: Array | None = None,
    *,
    use_kernel: bool = True,
    lower_bound: float | None = None,
    allow_neg_eigval: bool = False,
) -> tuple[Array, Array] | None:
    """The gates are made here too, since mlx-lm's decay underflows before its logarithm could."""
    rows, tokens, heads, features = v.shape
    has_kernel = mx.default_device() == mx.gpu and mx.metal.is_available() and k.shape[-1] % 32 == 0
    if tokens == 1 or (use_kernel and has_kernel):
        return None
    rate, step = mx.exp(A_log.astype(mx.float32)), a.astype(mx.float32) + dt_bias
    if lower_bound is None:
        log_decay = -rate * nn.softplus(step)
    else:
        log_decay = lower_bound * mx.sigmoid(rate * step)
    beta = mx.sigmoid(b.astype(mx.float32))
    gates = [x.reshape(rows, tokens, heads, -1) for x in (log_decay, beta * (1 + allow_neg_eigval))]
    if mask is not None:
        q, *gates = (mx.where(mask[:, :, None, None], x, 0) for x in (q, *gates))
    if state is None:
        state = mx.zeros((rows, heads, features, k.shape[-1]))
    y, state = _recomputed(rule)(q, k, v, *gates, state)
    return y.astype(q.dtype), state


def _recomputed(rule: DeltaRule) -> Any:
    """The backward pass keeps only the inputs, and runs the rule again."""

    def vjp(inputs: tuple[Array, ...], cotangents: tuple[Array, ...], _: Any) -> tuple[Array, ...]:
        # With `mx.checkpoint`, lazy MLX could start on every layer before any has its cotangent.
        waiting = mx.depends(list(inputs), list(cotangents))
        return tuple(mx.vjp(rule, waiting, list(cotangents))[1])

    function = mx.custom_function(rule)
    function.vjp(vjp)
    return function
