"""Llama (Touvron et al., 2023) and its near kin, under the names in their checkpoints.

Qwen2 adds biases, Qwen3 normalizes queries and keys, and Mixtral routes each token to a few of
its MLPs. Its balancing loss is taken per sequence, as in DeepSeek-V2, so that it does not depend
on how a batch is divided.
"""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from mlxcluster.arrays import Array, Host, Params
from mlxcluster.errors import InputError
from mlxcluster.lm.families import head_features
from mlxcluster.models.blueprint import Layer, Scope, chain, residual
from mlxcluster.models.decoder import Decoder, attend
from mlxcluster.models.segments import Context, Cost, Expert, Mixture, Routing

MODEL_TYPES = ("llama", "mistral", "mixtral", "qwen2", "qwen3")
# Other values of these would need another forward pass.
ASSUMED = {"hidden_act": ("silu",), "partial_rotary_factor": (1.0,)}


def declare(net: Decoder) -> None:
    config, width = net.config, net.config["hidden_size"]
    window = config.get("sliding_window") if config.get("use_sliding_window", True) else None
    if window and config["model_type"] != "llama" and net.positions > window:
        raise InputError(f"it attends through a window, so it takes {window} tokens at most")
    rotate = _rotation(config)
    net.segment("embedding", net.embedding("model.embed_tokens", width))
    for i in range(config["num_hidden_layers"]):
        path = f"model.layers.{i}"
        norm = _norm(net, f"{path}.input_layernorm", width)
        mixer = residual(chain(norm, _attention(net, f"{path}.self_attn", rotate)))
        if config["model_type"] == "mixtral":
            net.segment(f"{path}.self_attn", mixer)
            _mixture(net, path)
        else:
            norm = _norm(net, f"{path}.post_attention_layernorm", width)
            mlp = _mlp(net, f"{path}.mlp", ("gate_proj", "up_proj", "down_proj"))
            net.segment(path, mixer, residual(chain(norm, mlp)))
    tied_to = "model.embed_tokens" if config.get("tie_word_embeddings") else None
    net.head(_norm(net, "model.norm", width), width, tied_to)


def _norm(net: Decoder, path: str, width: int) -> Layer:
    return net.rms_norm(path, width, net.config["rms_norm_eps"])


def _attention(net: Decoder, path: str, rotate: Layer) -> Layer:
    config, width, features = net.config, net.config["hidden_size"], head_features({**net.config})
    heads, bias = config["num_attention_heads"], bool(config.get("attention_bias"))
    key_heads = config.get("num_key_value_heads") or heads

    def project(letter: str, count: int) -> Layer:
        has_bias = bias or config["model_type"] == "qwen2"
        layers = [net.projection(f"{path}.{letter}_proj", width, count * features, bias=has_bias)]
        layers.append(lambda _, x: x.reshape(*x.shape[:2], count, features))
        if letter != "v" and config["model_type"] == "qwen3":
            layers.append(_norm(net, f"{path}.{letter}_norm", features))
        return chain(*layers)

    q, k, v = project("q", heads), project("k", key_heads), project("v", key_heads)
    net.spend_on_attention(heads * features)
    return chain(
        lambda s, x: attend(s, rotate(s, q(s, x)), rotate(s, k(s, x)), v(s, x)),
        net.projection(f"{path}.o_proj", heads * features, width, bias=bias),
    )


def _mlp(net: Decoder, path: str, names: tuple[str, str, str]) -> Layer:
    width, inner = net.config["hidden_size"], net.config["intermediate_size"]
    bias = bool(net.config.get("mlp_bias"))
    gate, up = (net.projection(f"{path}.{name}", width, inner, bias=bias) for name in names[:2])
    down = net.projection(f"{path}.{names[2]}", inner, width, bias=bias)
    return lambda s, x: down(s, s.xp.swiglu(gate(s, x), up(s, x)))


def _mixture(net: Decoder, block: str) -> None:
    config, path, width = net.config, f"{block}.block_sparse_moe", net.config["hidden_size"]
    count, top_k = config["num_local_experts"], config["num_experts_per_tok"]
    norm = _norm(net, f"{block}.post_attention_layernorm", width)
    gate = net.linear(f"{path}.gate", width, count, net.std, bias=False)
    router, _ = net.take()

    def route(context: Context, tensors: Params, x_btd: Array) -> Routing:
        xp, scope, (b, t, _) = context.xp, Scope.of(context, tensors), x_btd.shape
        tokens_nd = norm(scope, x_btd).reshape(b * t, width)
        logits_ne = xp.astype(gate(scope, tokens_nd), "float32")
        ranking = np.argsort(-xp.to_host(xp.stop_gradient(logits_ne)), kind="stable")
        chosen_nk = np.ascontiguousarray(ranking[:, :top_k], np.int32)
        choices_nk = xp.asarray(chosen_nk)
        gates_nk = xp.softmax(xp.take_along(logits_ne, choices_nk))
        if not context.training:
            return Routing(x_btd, tokens_nd, choices_nk, gates_nk)
        # Each expert's share of a sequence's choices, as a multiple of an even share.
        load_b1e = (chosen_nk.reshape(b, -1, 1) == np.arange(count)).mean(1, keepdims=True) * count
        imbalance = xp.sum(xp.softmax(logits_ne).reshape(b, t, count) * xp.asarray(load_b1e))
        imbalance = imbalance / config["num_hidden_layers"]
        sums = {"loss": config.get("router_aux_loss_coef", 0) * imbalance, "imbalance": imbalance}
        return Routing(x_btd, tokens_nd, choices_nk, gates_nk, sums)

    def answer(mlp: Layer, context: Context, tensors: Params, rows: Array) -> Array:
        return mlp(Scope.of(context, tensors), rows)

    experts, each = [], Cost()
    for i in range(count):
        mlp = _mlp(net, f"{path}.experts.{i}", ("w1", "w3", "w2"))
        names, each = net.take()
        experts.append(Expert(names, functools.partial(answer, mlp)))
    cost = Cost(top_k * each.flops, top_k * each.activations, each.output)
    net.segments.append(Mixture(path, router, route, experts, cost, top_k))


def _rotation(config: Mapping[str, Any]) -> Layer:
    """The rotary embedding (Su et al., 2021), for arrays of (example, token, head, feature)."""
    frequencies = _frequencies(config)

    @functools.lru_cache(maxsize=4)
    def tables(tokens: int) -> tuple[Host, Host]:
        angles = np.arange(tokens)[:, None, None] * frequencies
        cos, sin = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)
        return np.concatenate([cos, cos], -1), np.concatenate([-sin, sin], -1)

    def forward(scope: Scope, x: Array) -> Array:
        xp, half = scope.xp, len(frequencies)
        cos, signed_sin = (xp.astype(xp.asarray(t), xp.dtype(x)) for t in tables(x.shape[1]))
        return x * cos + xp.concat([x[..., half:], x[..., :half]], -1) * signed_sin

    return forward


def _frequencies(config: Mapping[str, Any]) -> Host:
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    usual = 1e6 if config["model_type"] == "mixtral" else 1e4
    theta, features = rope.get("rope_theta") or config.get("rope_theta"), head_features({**config})
    plain = (theta or usual) ** -(np.arange(0, features, 2) / features)
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "default":
        return plain
    if kind == "linear":
        return plain / rope["factor"]
    if kind != "llama3":
        raise InputError(f"its rotary embedding is scaled by {kind}")
    # Slow rotations are stretched, fast ones are kept, and those between are blended.
    turns = rope["original_max_position_embeddings"] * plain / (2 * np.pi)
    kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
    return plain * (kept + (1 - kept) / rope["factor"])
