"""The fast decoder: a prompt goes through the model once, however many rows continue it.

The library's own modules do the projections, norms and MLPs; `mixers` joins them. A prompt's
last token is run as the first of each row, so the shared part yields no logits at all. No
padding reaches a linear layer, and a row that has ended costs none of their time.
"""

from collections.abc import Callable, Sequence

from mlxcluster.arrays import Array, Backend, Params
from mlxcluster.lm.decoder import Generation, Tokens, indices
from mlxcluster.lm.families import Family
from mlxcluster.lm.mixers import Grid, Mixer
from mlxcluster.lm.network import Layer, Network
from mlxcluster.lm.stack import Stack

Mix = Callable[[Mixer, str, Array, Layer], tuple[Array, Params]]


class SharedPromptDecoder:
    """Memories are flat dicts (`model.layers.3/keys`), so that they can be differentiated."""

    def __init__(self, network: Network, xp: Backend, family: Family, head_features: int) -> None:
        self.xp = xp
        self._stack = Stack(network, xp, family, head_features)

    def start(self, prompts: Sequence[Tokens], group_size: int) -> Generation:
        return _SharedGeneration(self, prompts, group_size)

    def prefill(self, prompt: Tokens) -> Params:
        length = len(prompt) - 1
        tokens = prompt[: max(length, 1)]  # A one-token prompt shares a cell that rows ignore.

        def mix(mixer: Mixer, block: str, x_nd: Array, rotate: Layer) -> tuple[Array, Params]:
            return mixer.prefill(x_nd, rotate, length)

        return self._run(tokens, range(len(tokens)), mix, memory_only=True)[1]

    def logits(self, prompt: Tokens, shared: Params, completions: Sequence[Tokens]) -> Array:
        width, length = max(map(len, completions)), len(prompt) - 1
        places = [
            (g, t) for g, completion in enumerate(completions) for t in range(len(completion))
        ]
        cells = [g * width + t for g, t in places]
        grid = Grid(self.xp, (1, len(completions), width), cells, [length])
        tokens = [token for c in completions for token in (prompt[-1], *c[:-1])]
        return self.extend(tokens, [length + t for _, t in places], grid, shared, {})[0]

    def extend(
        self, tokens: Tokens, positions: Sequence[int], grid: Grid, shared: Params, own: Params
    ) -> tuple[Array, Params]:
        """The logits after each token, and the rows' own memory with these tokens in it."""
        shared_by_block, own_by_block = _by_block(shared), _by_block(own)

        def mix(mixer: Mixer, block: str, x_nd: Array, rotate: Layer) -> tuple[Array, Params]:
            return mixer.extend(
                x_nd, rotate, grid, shared_by_block[block], own_by_block.get(block, {})
            )

        hidden_nd, own = self._run(tokens, positions, mix)
        return self._stack.logits(hidden_nd), own

    def _run(
        self, tokens: Tokens, positions: Sequence[int], mix: Mix, *, memory_only: bool = False
    ) -> tuple[Array, Params]:
        memory: Params = {}

        def mix_and_keep(mixer: Mixer, block: str, x_nd: Array, rotate: Layer) -> Array:
            mixed, kept = mix(mixer, block, x_nd, rotate)
            memory.update({f"{block}/{name}": x for name, x in kept.items()})
            return mixed

        positions_n = indices(self.xp, positions)
        hidden = self._stack.embed(tokens, positions_n)
        return self._stack.run(hidden, positions_n, mix_and_keep, mixers_only=memory_only), memory


class _SharedGeneration:
    def __init__(
        self, decoder: SharedPromptDecoder, prompts: Sequence[Tokens], group_size: int
    ) -> None:
        self._decoder = decoder
        self._group_size = group_size
        self._lengths = {p: len(prompt) - 1 for p, prompt in enumerate(prompts)}
        self._written = 0
        self._own: Params = {}
        memories = []
        for prompt in prompts:  # One by one, so that none is padded.
            memories.append(decoder.prefill(prompt))
            decoder.xp.eval(memories[-1])
        self._shared = {
            name: _joined(decoder.xp, [memory.pop(name) for memory in memories])
            for name in list(memories[0])
        }

    def next_logits(self, rows: Sequence[int], tokens: Tokens) -> Array:
        xp, size = self._decoder.xp, self._group_size
        self._drop_ended({row // size for row in rows})
        place = {prompt: i for i, prompt in enumerate(self._lengths)}
        cells = [place[row // size] * size + row % size for row in rows]
        grid = Grid(xp, (len(place), size, 1), cells, list(self._lengths.values()))
        positions = [self._lengths[row // size] + self._written for row in rows]
        logits, self._own = self._decoder.extend(tokens, positions, grid, self._shared, self._own)
        self._written += 1
        return logits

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

    return xp.concat([padded(part) for part in parts])
