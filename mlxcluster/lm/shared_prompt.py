"""The fast decoder: a prompt goes through the model once, however many rows continue it.

The library's own modules do the projections, norms and MLPs; `mixers` joins them. A prompt's
last token is run as the first of each row, so the shared part yields no logits at all. No
padding reaches a linear layer, and a row that has ended costs none of their time.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from mlxcluster.arrays import Array, Backend, Params
from mlxcluster.lm.backend import Layer, ModelBackend
from mlxcluster.lm.decoder import Generation, Tokens, indices
from mlxcluster.lm.families import Family
from mlxcluster.lm.mixers import Attention, Grid, Mixer
from mlxcluster.lm.stack import Stack


class Passage(NamedTuple):
    """Tokens on their way through the blocks: a prompt's, or with a grid those of its rows."""

    tokens: Tokens | Array
    positions_n: Array
    grid: Grid | None = None
    shared_length: int = 0  # How much of a prompt its rows will see.


class SharedPromptDecoder:
    """Memories are flat dicts (`model.layers.3/keys`), so that they can be differentiated."""

    def __init__(
        self,
        network: ModelBackend,
        xp: Backend,
        family: Family,
        head_features: int,
        attention: type[Attention] = Attention,
    ) -> None:
        self.xp = xp
        self._network = network
        self._layout = family, head_features
        self._stack = Stack(network, xp, family, head_features, attention_type=attention)
        self.blocks = self._stack.blocks

    def start(
        self, prompts: Sequence[Tokens], group_size: int, memories: Sequence[Params]
    ) -> Generation:
        if not (twin := self._network.twin(compiled=True)):
            return _SharedGeneration(self, prompts, group_size, memories)
        on_host = [{name: self.xp.to_host(x) for name, x in each.items()} for each in memories]
        decoder = SharedPromptDecoder(twin, twin.xp, *self._layout, twin.attention)
        return _SharedGeneration(decoder, prompts, group_size, on_host)

    def prefill(self, prompt: Tokens) -> Params:
        passage = self.reading(prompt)
        return self.run(passage, self.embed(passage), {})[1]

    def features(self, prompt: Tokens, shared: Params, completions: Sequence[Tokens]) -> Array:
        passage = self.continuing(prompt, completions)
        return self.run(passage, self.embed(passage), shared)[0]

    def head(self, features_nd: Array) -> Array:
        return self._stack.logits(features_nd)

    def reading(self, prompt: Tokens) -> Passage:
        length = len(prompt) - 1
        tokens = prompt[: max(length, 1)]  # A one-token prompt shares a cell that rows ignore.
        return Passage(tokens, indices(self.xp, range(len(tokens))), shared_length=length)

    def continuing(self, prompt: Tokens, completions: Sequence[Tokens]) -> Passage:
        width, length = max(map(len, completions)), len(prompt) - 1
        places = [
            (g, t) for g, completion in enumerate(completions) for t in range(len(completion))
        ]
        cells = [g * width + t for g, t in places]
        grid = Grid(self.xp, (1, len(completions), width), cells, [length])
        tokens = [token for c in completions for token in (prompt[-1], *c[:-1])]
        return Passage(tokens, indices(self.xp, [length + t for _, t in places]), grid)

    def embed(self, passage: Passage) -> Array:
        return self._stack.embed(passage.tokens, passage.positions_n)

    def run(
        self,
        passage: Passage,
        hidden_nd: Array,
        shared: Params,
        blocks: Iterable[str] | None = None,
        own: Params | None = None,
    ) -> tuple[Array, Params]:
        """The blocks' output, and a prompt's memory or the rows' `own` with these tokens in it."""
        shared_by_block, own_by_block, grid = _by_block(shared), _by_block(own or {}), passage.grid
        memory: Params = {}

        def mix(mixer: Mixer, block: str, x_nd: Array, rotate: Layer) -> Array:
            if grid is None:
                mixed, kept = mixer.prefill(x_nd, rotate, passage.shared_length)
            else:
                before = shared_by_block[block], own_by_block.get(block, {})
                mixed, kept = mixer.extend(x_nd, rotate, grid, *before)
            memory.update({f"{block}/{name}": x for name, x in kept.items()})
            return mixed

        positions_n, is_prompt = passage.positions_n, grid is None
        return self._stack.run(hidden_nd, positions_n, mix, blocks, mixers_only=is_prompt), memory


class _SharedGeneration:
    def __init__(
        self,
        decoder: SharedPromptDecoder,
        prompts: Sequence[Tokens],
        group_size: int,
        memories: Sequence[Params],
    ) -> None:
        self._decoder = decoder
        self._group_size = group_size
        self._lengths = {p: len(prompt) - 1 for p, prompt in enumerate(prompts)}
        self._written = 0
        self._own: Params = {}
        self._shared = {
            name: _joined(decoder.xp, [memory[name] for memory in memories]) for name in memories[0]
        }

    def next_logits(self, rows: Sequence[int], tokens: Tokens | Array) -> Array:
        decoder, size = self._decoder, self._group_size
        self._drop_ended({row // size for row in rows})
        place = {prompt: i for i, prompt in enumerate(self._lengths)}
        cells = [place[row // size] * size + row % size for row in rows]
        grid = Grid(decoder.xp, (len(place), size, 1), cells, list(self._lengths.values()))
        positions = [self._lengths[row // size] + self._written for row in rows]
        passage = Passage(tokens, indices(decoder.xp, positions), grid)
        hidden, self._own = decoder.run(
            passage, decoder.embed(passage), self._shared, own=self._own
        )
        self._written += 1
        return decoder.head(hidden)

    def _drop_ended(self, live: set[int]) -> None:
        """Stop attending for prompts whose rows have all ended, once that is worth a copy."""
        if len(live) <= 0.8 * len(self._lengths):
            xp = self._decoder.xp
            kept = indices(xp, [i for i, prompt in enumerate(self._lengths) if prompt in live])
            self._lengths = {p: length for p, length in self._lengths.items() if p in live}
            longest = max(1, *self._lengths.values())
            for name in (name for name in self._shared if not name.endswith("/window")):
                self._shared[name] = self._shared[name][:, :, :longest]
            for memory in (self._shared, self._own):
                memory.update((name, xp.take(x, kept)) for name, x in memory.items())


def _by_block(memory: Params) -> dict[str, Params]:
    blocks: dict[str, Params] = {}
    for name, x in memory.items():
        block, _, part = name.partition("/")
        blocks.setdefault(block, {})[part] = x
    return blocks


def _joined(xp: Backend, parts: list[Array]) -> Array:
    """Join the prompts' memories, padded to one length along the position axis."""
    length = max(part.shape[2] for part in parts)

    def padded(x: Array) -> Array:
        p, h, own_length, d = x.shape
        padding = xp.zeros((p, h, length - own_length, d), xp.dtype(x))
        return xp.concat([x, padding], 2) if own_length < length else x

    return xp.concat([padded(part) for part in parts]) if len(parts) > 1 else parts[0]
