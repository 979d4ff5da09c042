"""Our delta rule in place of transformers' fallback. fla's kernels stay, where they run."""

import functools
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import torch

from mlxcluster.arrays import Array
from mlxcluster.lm.delta_rule import DeltaRule
from mlxcluster.lm.linear_attention import replace

# With one decay for a head, and with one for each of a key's features.
_NAMES = ("torch_chunk_gated_delta_rule", "chunk_kimi_delta_attention")
_NORM_EPSILON = 1e-6


def hook(library: Any) -> bool:
    """Gives whether the model has such layers."""
    return any(replace(library.modules(), name, chunk_gated_delta_rule) for name in _NAMES)


def chunk_gated_delta_rule(
    rule: DeltaRule,
    query: Array,
    key: Array,
    value: Array,
    g: Array,
    beta: Array,
    initial_state: Array | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Array, Array | None] | None:
    """transformers' states are the transposes of ours."""
    rows, tokens, heads, features = value.shape
    if tokens == 0 or (query.is_cuda and _has_fla()):
        return None

    def attend(q: Array, k: Array, *others: Array) -> tuple[Array, Array]:
        q, k = q.float(), k.float()
        if use_qk_l2norm_in_kernel:
            q, k = (x * torch.rsqrt((x * x).sum(-1, keepdim=True) + _NORM_EPSILON) for x in (q, k))
        return rule(q * q.shape[-1] ** -0.5, k, *others)

    if initial_state is None:
        initial_state = rule.xp.zeros((rows, heads, key.shape[-1], features))
    gates = (x.reshape(rows, tokens, heads, -1) for x in (g, beta))
    inputs = query, key, value, *gates, initial_state.mT
    y, state = _Recomputed.apply(attend, rule.xp.vjp, *inputs)  # type: ignore[no-untyped-call]
    return y, state.mT if output_final_state else None


@functools.cache
def _has_fla() -> bool:
    return find_spec("fla") is not None


class _Recomputed(torch.autograd.Function):
    """The backward pass keeps only the inputs, and runs `f` again.

    `torch.utils.checkpoint` would import torch's compiler, which takes seconds.
    """

    @staticmethod
    def forward(context: Any, f: Callable[..., Any], vjp: Any, *inputs: Array) -> Any:
        context.pull_back = functools.partial(vjp, f)
        context.save_for_backward(*inputs)
        return f(*inputs)

    @staticmethod
    def backward(context: Any, *cotangents: Array) -> tuple[Array | None, ...]:
        _, gradients = context.pull_back(context.saved_tensors, cotangents)
        return None, None, *gradients
