"""`Predictor`: a model as it stands, to sample from and to score with."""

import logging
from collections.abc import Iterator, Sequence

import numpy as np

from mlxcluster.arrays import Array, Backend, Host, Params
from mlxcluster.arrays.random import Stream
from mlxcluster.collectives import Group
from mlxcluster.collectives.schedules import split
from mlxcluster.errors import InputError
from mlxcluster.lm.adapters import load_adapter
from mlxcluster.lm.backend import ModelBackend, adaptable, load_model, lora_layers
from mlxcluster.lm.decoder import Decoder, PlainDecoder, Tokens, indices
from mlxcluster.lm.families import family_of, head_features
from mlxcluster.lm.sampling import Sampled, Sampling, generate
from mlxcluster.lm.shared_prompt import SharedPromptDecoder
from mlxcluster.lm.source import ModelSource
from mlxcluster.lm.weights import Wanted

log = logging.getLogger(__name__)

# How far two ways to compute one model's logits may differ, relative to the logits' spread.
_TOLERANCE = {"float32": 2e-3, "bfloat16": 0.2}
_PROBE_COMPLETION = range(36, 44)
# Logits are the largest arrays of a pass, so they are made for this many tokens at a time.
CHUNK_TOKENS = 128


def load_predictor(source: ModelSource, xp: Backend, dtype: str) -> "Predictor":
    """The model with the adapter that came with it, if one did."""
    network = load_model(source, xp, dtype, frozen=True)
    apply_adapter(network, source, xp, dtype)
    return Predictor(network, source, xp, dtype)


def apply_adapter(
    network: ModelBackend, source: ModelSource, xp: Backend, dtype: str, only: Wanted | None = None
) -> None:
    if source.adapter:
        adapter = load_adapter(source.adapter, source, lora_layers(network))
        for path in filter(only, adapter.pairs):
            down, up = adapter.pairs[path]
            pair = [xp.astype(xp.asarray(x), dtype) for x in (down, up * adapter.scale)]
            network.set_lora(path, *pair)


class Predictor:
    def __init__(self, network: ModelBackend, source: ModelSource, xp: Backend, dtype: str) -> None:
        self.xp = xp
        self.network = network
        self._source = source
        self._dtype = dtype
        self.decoder = self._fastest_decoder()

    def sample(
        self, prompts: Sequence[Tokens], streams: Sequence[Sequence[Stream]], sampling: Sampling
    ) -> list[list[list[int]]]:
        return [
            [row.tokens for row in group] for group in self.roll_out(prompts, streams, sampling)
        ]

    def roll_out(
        self,
        prompts: Sequence[Tokens],
        streams: Sequence[Sequence[Stream]],
        sampling: Sampling,
        memories: Sequence[Params] = (),
    ) -> list[list[Sampled]]:
        """`memories` are what `read` gave for the prompts, where the caller has that."""
        with self.xp.inference():
            width = max(map(len, streams))
            generation = self.decoder.start(prompts, width, memories or [*map(self.read, prompts)])
            return generate(generation, self.xp, prompts, streams, sampling, self.network.launch)

    def read(self, prompt: Tokens) -> Params:
        """What a prompt's completions share. Prompts go one by one, so that none is padded."""
        self.xp.eval(memory := self.decoder.prefill(prompt))
        return memory

    def score(
        self,
        prompt: Tokens,
        completions: Sequence[Tokens],
        temperature: float = 1.0,
        shared: Params | None = None,
    ) -> Array:
        """The log-probability of each of the completions' tokens, end to end. No gradient."""
        shared = self.decoder.prefill(prompt) if shared is None else shared
        features_nd, parts = self.decoder.features(prompt, shared, completions), []
        for rows, targets in chunks(completions):
            parts.append(self.log_probs(features_nd[rows], targets, temperature))
            self.xp.eval(parts[-1])
        return self.xp.concat(parts)

    def log_probs(self, features_nd: Array, targets: Tokens, temperature: float) -> Array:
        logits_nv = self.xp.astype(self.decoder.head(features_nd), "float32")
        if temperature != 1:
            logits_nv = logits_nv / temperature
        return self.xp.log_softmax_at(logits_nv, indices(self.xp, targets)[:, None])

    def check_fleet(self, group: Group, longest_tokens: int = 0) -> None:
        """Refuse a job whose ranks do not compute the same model, up to that many tokens."""
        if group.size == 1:
            return
        names = group.gather_json((sorted(adaptable(self.network)), self.xp.name))
        for rank, (paths, backend) in enumerate(names):
            if paths != names[0][0]:
                raise InputError(
                    f"{backend} on {group.name(rank)} and {names[0][1]} on {group.name(0)} name "
                    f"the layers of {self._source.name} differently. Run it on one backend."
                )
        # A window or a change of RoPE only shows on long inputs. Known families have neither.
        mine = self._probe(self.decoder, 0 if family_of(self._source.config) else longest_tokens)
        gaps = group.gather_json((_gap(mine, group.broadcast(mine)), self.xp.name))
        for rank, (gap, backend) in enumerate(gaps):
            if not gap <= _TOLERANCE[self._dtype]:
                raise InputError(
                    f"{self._source.name} gives other logits on {group.name(rank)} with {backend} "
                    f"than on {group.name(0)} with {gaps[0][1]}: they differ by {gap:.1%} of their "
                    "spread. Run it on one backend."
                )

    def _fastest_decoder(self) -> Decoder:
        """The shared-prompt decoder, where it reproduces the library's own forward pass."""
        config, plain = self._source.config, PlainDecoder(self.network, self.xp)
        if family := family_of(config):
            fast = SharedPromptDecoder(self.network, self.xp, family, head_features(config))
            if _gap(self._probe(fast), self._probe(plain)) <= _TOLERANCE[self._dtype]:
                return fast
        log.info(
            f"{self._source.name} takes the general path, which repeats a prompt for each row."
        )
        return plain

    def _probe(self, decoder: Decoder, tokens: int = 0) -> Host:
        prompt = [20 + i * 7 % 61 for i in range(max(16, tokens - len(_PROBE_COMPLETION)))]
        logits = decoder.head(
            decoder.features(prompt, decoder.prefill(prompt), [_PROBE_COMPLETION])
        )
        return self.xp.to_host(self.xp.astype(logits, "float32"))


def chunks(completions: Sequence[Tokens]) -> Iterator[tuple[slice, Tokens]]:
    """The completions' tokens, end to end, in parts of about equal size."""
    tokens = [token for completion in completions for token in completion]
    for part in split(len(tokens), -(-len(tokens) // CHUNK_TOKENS)):
        yield part, tokens[part]


def _gap(logits: Host, reference: Host) -> float:
    difference = (logits - reference).std(-1).max()
    return float(difference / np.maximum(reference.std(-1).mean(), 1e-12))
