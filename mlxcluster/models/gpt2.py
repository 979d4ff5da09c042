"""GPT-2 (Radford et al., 2019), under transformers' names. It trains without dropout."""

from mlxcluster.arrays import Array
from mlxcluster.models.blueprint import Scope, chain, residual
from mlxcluster.models.decoder import Decoder, attend


def declare(net: Decoder) -> None:
    config, width = net.config, net.config["n_embd"]
    words = net.embedding("transformer.wte", width)
    places = net.tensor("transformer.wpe.weight", [config["n_positions"], width], std=net.std)
    net.segment("embedding", words, lambda scope, x: x + scope.tensors[places][: x.shape[1]])
    for i in range(config["n_layer"]):
        _block(net, f"transformer.h.{i}")
    norm = net.layer_norm("transformer.ln_f", width, config["layer_norm_epsilon"])
    net.head(norm, width, "transformer.wte")


def _block(net: Decoder, path: str) -> None:
    config, width, heads = net.config, net.config["n_embd"], net.config["n_head"]
    inner, eps = 4 * width, config["layer_norm_epsilon"]
    gain = (2 * config["n_layer"]) ** -0.5  # So that the residual stream does not grow with depth.

    def attention(scope: Scope, qkv: Array) -> Array:
        parts = (qkv[..., i * width : (i + 1) * width] for i in range(3))
        return attend(scope, *(x.reshape(*x.shape[:2], heads, -1) for x in parts))

    net.spend_on_attention(width)
    mixer = chain(
        net.layer_norm(f"{path}.ln_1", width, eps),
        net.projection(f"{path}.attn.c_attn", width, 3 * width, bias=True, transposed=True),
        attention,
        net.projection(f"{path}.attn.c_proj", width, width, bias=True, transposed=True, gain=gain),
    )
    mlp = chain(
        net.layer_norm(f"{path}.ln_2", width, eps),
        net.projection(f"{path}.mlp.c_fc", width, inner, bias=True, transposed=True),
        lambda scope, x: scope.xp.gelu(x),
        net.projection(f"{path}.mlp.c_proj", inner, width, bias=True, transposed=True, gain=gain),
    )
    net.segment(path, residual(mixer), residual(mlp))
