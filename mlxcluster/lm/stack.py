"""A family's blocks, assembled from the library's modules and our mixers."""

import itertools
from collections.abc import Callable, Iterable

from mlxcluster import cancel
from mlxcluster.arrays import Array, Backend
from mlxcluster.lm.backend import Layer, ModelBackend
from mlxcluster.lm.decoder import Tokens, indices
from mlxcluster.lm.families import Family
from mlxcluster.lm.mixers import Attention, Mixer, ShortConvolution

# Runs a block's mixer, given the block's path, its input and the rotary embedding.
Mix = Callable[[Mixer, str, Array, Layer], Array]


class Stack:
    """All the blocks, or only those with these `numbers`. Tokens are a flat list throughout."""

    def __init__(
        self,
        network: ModelBackend,
        xp: Backend,
        family: Family,
        head_features: int,
        numbers: Iterable[int] | None = None,
        attention_type: type[Attention] = Attention,
    ) -> None:
        self._network = network
        self._xp = xp
        self._family = family
        self._mixers: dict[str, Mixer] = {}
        self._rotary: str | None = None
        paths = (
            f"{family.blocks}.{i}" for i in (itertools.count() if numbers is None else numbers)
        )
        for block in itertools.takewhile(lambda path: network.module(path) is not None, paths):
            if network.module(attention := f"{block}.{family.attention}") is None:
                self._mixers[block] = ShortConvolution(network, xp, f"{block}.conv")
            else:
                self._mixers[block] = attention_type(network, xp, attention, family, head_features)
                self._rotary = None if family.position_table else attention

    @property
    def blocks(self) -> list[str]:
        return list(self._mixers)

    def embed(self, tokens: Tokens | Array, positions_n: Array) -> Array:
        family, module = self._family, self._network.module
        hidden = module(family.embedding)(indices(self._xp, tokens))
        if family.position_table:
            hidden = hidden + module(family.position_table)(positions_n)
        return hidden

    def run(
        self,
        hidden: Array,
        positions_n: Array,
        mix: Mix,
        blocks: Iterable[str] | None = None,
        *,
        mixers_only: bool = False,
    ) -> Array:
        """`mixers_only` stops after the last mixer, for a caller that wants just their memory."""
        family, module = self._family, self._network.module
        rotate = self._network.rotation(self._rotary, positions_n) if self._rotary else _unrotated
        for block in self._mixers if blocks is None else blocks:
            cancel.check()
            mixer = self._mixers[block]
            mixed = mix(mixer, block, module(f"{block}.{family.mixer_norm}")(hidden), rotate)
            if mixers_only and block == next(reversed(self._mixers)):
                break
            hidden = hidden + mixed
            normed = module(f"{block}.{family.mlp_norm}")(hidden)
            hidden = hidden + module(f"{block}.{family.mlp}")(normed)
        return hidden

    def logits(self, hidden_nd: Array) -> Array:
        return self._network.head(self._network.module(self._family.final_norm)(hidden_nd))


def _unrotated(x: Array) -> Array:
    return x
