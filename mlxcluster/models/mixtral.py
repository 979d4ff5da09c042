"""Mixtral (Jiang et al., 2024), with each expert as a function of its own.

A library runs a block's experts as one module, so `ep`, which puts them on different ranks, needs
this definition. Its balancing loss is taken per sequence, as in DeepSeek-V2, so that it does not
depend on how a batch is divided.
"""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from mlxcluster.arrays import Array, Host, Params
from mlxcluster.lm.sizes import head_features
from mlxcluster.models.blueprint import Layer, Scope, chain, residual
from mlxcluster.models.decoder import Decoder, attend
from mlxcluster.models.segments import Context, Cost, Expert, Mixture, Routing


def unsupported(config: Mapping[str, Any], tokens: int) -> str | None:
    """Why this definition is not that of a config, on sequences of up to `tokens`."""
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    if config["model_type"] != "mixtral":
        return f"its model_type is {config['model_type']}"
    if "quantization" in config or "quantization_config" in config:
        return "it is quantized"
    if tokens > (window := config.get("sliding_window") or tokens):
        return f"it attends through a window of {window} tokens"
    if rope.get("rope_type", rope.get("type", "default")) != "default":
        return "its rotary embedding is scaled"
    return None if config.get("hidden_act", "silu") == "silu" else "its hidden_act is not silu"


def declare(net: Decoder) -> None:
    config, width = net.config, net.config["hidden_size"]
    rotate = _rotation(config)
    net.segment("embedding", net.embedding("model.embed_tokens", width))
    for i in range(config["num_hidden_layers"]):
        path = f"model.layers.{i}"
        norm = _norm(net, f"{path}.input_layernorm", width)
        attention = _attention(net, f"{path}.self_attn", rotate)
        net.segment(f"{path}.self_attn", residual(chain(norm, attention)))
        _mixture(net, path)
    tied_to = "model.embed_tokens" if config.get("tie_word_embeddings") else None
    net.head(_norm(net, "model.norm", width), width, tied_to)


def _norm(net: Decoder, path: str, width: int) -> Layer:
    return net.rms_norm(path, width, net.config["rms_norm_eps"])


def _attention(net: Decoder, path: str, rotate: Layer) -> Layer:
    config, width, features = net.config, net.config["hidden_size"], head_features(net.config)
    heads = config["num_attention_heads"]
    key_heads = config.get("num_key_value_heads") or heads

    def project(letter: str, count: int) -> Layer:
        linear = net.projection(f"{path}.{letter}_proj", width, count * features)
        return chain(linear, lambda _, x: x.reshape(*x.shape[:2], count, features))

    q, k, v = project("q", heads), project("k", key_heads), project("v", key_heads)
    net.spend_on_attention(heads * features)
    return chain(
        lambda s, x: attend(s, rotate(s, q(s, x)), rotate(s, k(s, x)), v(s, x)),
        net.projection(f"{path}.o_proj", heads * features, width),
    )


def _expert(net: Decoder, path: str) -> Layer:
    width, inner = net.config["hidden_size"], net.config["intermediate_size"]
    gate, up = (net.projection(f"{path}.{name}", width, inner) for name in ("w1", "w3"))
    down = net.projection(f"{path}.w2", inner, width)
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
        mlp = _expert(net, f"{path}.experts.{i}")
        names, each = net.take()
        experts.append(Expert(names, functools.partial(answer, mlp)))
    cost = Cost(top_k * each.flops, top_k * each.activations, each.output)
    net.segments.append(Mixture(path, router, route, experts, cost, top_k))


def _rotation(config: Mapping[str, Any]) -> Layer:
    """The rotary embedding (Su et al., 2021), for arrays of (example, token, head, feature)."""
    theta = (config.get("rope_parameters") or config).get("rope_theta") or 1e6
    features = head_features(config)
    frequencies = theta ** -(np.arange(0, features, 2) / features)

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
