"""`LanguageModel`: sampling, scoring and gradients as functions of the trainable tensors."""

import logging
from collections.abc import Callable, Sequence

import numpy as np

from mlxcluster.arrays import Array, Backend, Host, Params
from mlxcluster.arrays.random import Stream
from mlxcluster.collectives import Group
from mlxcluster.errors import InputError
from mlxcluster.lm.decoder import Decoder, PlainDecoder, Tokens, indices
from mlxcluster.lm.families import family_of, head_features
from mlxcluster.lm.network import adaptable, load_network
from mlxcluster.lm.sampling import Sampling, generate
from mlxcluster.lm.settings import ModelSettings
from mlxcluster.lm.shared_prompt import SharedPromptDecoder
from mlxcluster.lm.source import ModelSource
from mlxcluster.lm.tuning import AllWeights, Lora, Tuning

log = logging.getLogger(__name__)

# From the log-probabilities of some completions' tokens, end to end: a sum, and any extras.
Loss = Callable[[Array], tuple[Array, Params]]

# How far two ways to compute one model's logits may differ, relative to the logits' spread.
_TOLERANCE = {"float32": 2e-3, "bfloat16": 0.2}
_PROBE_COMPLETION = range(36, 44)


class LanguageModel:
    def __init__(
        self, source: ModelSource, settings: ModelSettings, xp: Backend, dtype: str
    ) -> None:
        self.xp = xp
        self._source = source
        self._dtype = dtype
        self.tuning: Tuning
        if rank := settings.lora_rank:
            self._network = load_network(source, xp, dtype, frozen=True)
            self.tuning = Lora(self._network, xp, source, dtype, rank, settings.lora_alpha)
        elif source.is_mlx_quantized:
            raise InputError(f"{source.name} is quantized, so it needs a --lora-rank above 0.")
        else:
            self._network = load_network(source, xp, "float32", frozen=False)
            self.tuning = AllWeights(self._network, xp, source, dtype)
        self.decoder = self._fastest_decoder()

    def sample(
        self,
        params: Params,
        prompts: Sequence[Tokens],
        streams: Sequence[Sequence[Stream]],
        sampling: Sampling,
    ) -> list[list[list[int]]]:
        self.tuning.bind(params)
        return generate(self.decoder, self.xp, prompts, streams, sampling)

    def log_probs(
        self,
        params: Params,
        prompt: Tokens,
        batches: Sequence[Sequence[Tokens]],
        temperature: float,
    ) -> list[Array]:
        """For each batch of completions, the log-probability of each token, end to end."""
        self.tuning.bind(params)
        shared, found = self.decoder.prefill(prompt), []
        for completions in batches:
            found.append(self._score(prompt, shared, completions, temperature))
            self.xp.eval(found[-1])
        return found

    def gradient(
        self,
        params: Params,
        prompt: Tokens,
        batches: Sequence[tuple[Sequence[Tokens], Loss]],
        temperature: float,
    ) -> tuple[Params, list[Params]]:
        """The gradient of the batches' summed losses, and each loss's extras.

        One batch's activations are held at a time, yet the prompt has one backward pass. The
        earlier batches treat its memory as an input, and collect what they owe it. The last
        batch runs the prompt itself, and settles that debt along with its own.
        """
        xp, results = self.xp, []
        totals: Params = {}

        def differentiate(inputs: Params, completions: Sequence[Tokens], loss: Loss) -> None:
            def objective(inputs: Params) -> tuple[Array, Params]:
                self.tuning.bind({name: inputs[name] for name in params})
                shared = {name: x for name, x in inputs.items() if name not in params}
                debt = 0
                if not shared:
                    shared = self.decoder.prefill(prompt)
                    debt = sum(xp.sum(x * totals.pop(n)) for n, x in shared.items() if n in totals)
                value, extras = loss(self._score(prompt, shared, completions, temperature))
                return value + debt, extras

            (_, extras), grads = xp.value_and_grad(objective, inputs)
            for name, grad in grads.items():
                totals[name] = xp.astype(grad, "float32") + totals.get(name, 0)
            xp.eval(totals, extras)
            results.append(extras)

        if len(batches) > 1:
            self.tuning.bind(params)
            shared = self.decoder.prefill(prompt)
            for batch in batches[:-1]:
                differentiate(params | shared, *batch)
        differentiate(params, *batches[-1])
        return totals, results

    def check_fleet(self, params: Params, group: Group, longest_tokens: int = 0) -> None:
        """Refuse a job whose ranks do not compute the same model, up to that many tokens."""
        if group.size == 1:
            return
        self.tuning.bind(params)
        names = group.gather_json((sorted(adaptable(self._network)), self.xp.name))
        for rank, (paths, backend) in enumerate(names):
            if paths != names[0][0]:
                raise InputError(
                    f"{backend} on {group.name(rank)} and {names[0][1]} on {group.name(0)} name "
                    f"the layers of {self._source.name} differently. Train this model on one backend."
                )
        # A window or a change of RoPE only shows on long inputs. Known families have neither.
        mine = self._probe(self.decoder, 0 if family_of(self._source.config) else longest_tokens)
        gaps = group.gather_json((_gap(mine, group.broadcast(mine)), self.xp.name))
        for rank, (gap, backend) in enumerate(gaps):
            if not gap <= _TOLERANCE[self._dtype]:
                raise InputError(
                    f"{self._source.name} gives other logits on {group.name(rank)} with {backend} "
                    f"than on {group.name(0)} with {gaps[0][1]}: they differ by {gap:.1%} of their "
                    "spread. Train this model on one backend."
                )

    def _score(
        self, prompt: Tokens, shared: Params, completions: Sequence[Tokens], temperature: float
    ) -> Array:
        xp = self.xp
        logits_nv = xp.astype(self.decoder.logits(prompt, shared, completions), "float32")
        if temperature != 1:
            logits_nv = logits_nv / temperature
        targets_n1 = indices(xp, [[token] for completion in completions for token in completion])
        return xp.take_along(logits_nv, targets_n1)[:, 0] - xp.logsumexp(logits_nv)

    def _fastest_decoder(self) -> Decoder:
        """The shared-prompt decoder, where it reproduces the library's own forward pass."""
        config, plain = self._source.config, PlainDecoder(self._network, self.xp)
        if family := family_of(config):
            fast = SharedPromptDecoder(self._network, self.xp, family, head_features(config))
            if _gap(self._probe(fast), self._probe(plain)) <= _TOLERANCE[self._dtype]:
                return fast
        log.info(
            f"{self._source.name} takes the general path, which repeats a prompt for each row."
        )
        return plain

    def _probe(self, decoder: Decoder, tokens: int = 0) -> Host:
        prompt = [20 + i * 7 % 61 for i in range(max(16, tokens - len(_PROBE_COMPLETION)))]
        logits = decoder.logits(prompt, decoder.prefill(prompt), [_PROBE_COMPLETION])
        return self.xp.to_host(self.xp.astype(logits, "float32"))


def _gap(logits: Host, reference: Host) -> float:
    difference = (logits - reference).std(-1).max()
    return float(difference / np.maximum(reference.std(-1).mean(), 1e-12))
