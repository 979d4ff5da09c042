"""`LanguageModel`: a model as a function of its trainable tensors."""

import functools
import gc
from collections.abc import Callable, Sequence

from mlxcluster.arrays import Array, Backend, Params
from mlxcluster.arrays.random import Stream
from mlxcluster.errors import InputError
from mlxcluster.lm.all_weights import AllWeights
from mlxcluster.lm.backend import load_model
from mlxcluster.lm.decoder import Tokens
from mlxcluster.lm.predictor import Predictor, chunks
from mlxcluster.lm.recompute import Recomputation
from mlxcluster.lm.sampling import Sampled, Sampling
from mlxcluster.lm.settings import ModelSettings
from mlxcluster.lm.shared_prompt import SharedPromptDecoder
from mlxcluster.lm.source import ModelSource
from mlxcluster.lm.tuning import Lora, Tuning

# From the log-probabilities of some completions' tokens, end to end: a sum, and any extras.
Loss = Callable[[Array], tuple[Array, Params]]


class LanguageModel:
    def __init__(
        self, source: ModelSource, settings: ModelSettings, xp: Backend, dtype: str
    ) -> None:
        self.xp = xp
        self.tuning: Tuning
        if settings.lora_rank:
            network = load_model(source, xp, dtype, frozen=True)
            self.tuning = Lora(network, xp, source, dtype, settings)
        elif source.is_mlx_quantized:
            raise InputError(f"{source.name} is quantized, so it needs a --lora-rank above 0.")
        else:
            network = load_model(source, xp, "float32", frozen=False)
            self.tuning = AllWeights(network, xp, dtype)
        self.predictor = Predictor(network, source, xp, dtype)
        self.shares_prompts = isinstance(self.predictor.decoder, SharedPromptDecoder)
        self.recomputes = settings.grad_checkpoint
        if self.recomputes and not self.shares_prompts:
            raise InputError(
                f"--grad-checkpoint does not work on the general path, which {source.name} takes. "
                "Lower --micro-batch or --lora-layers instead."
            )
        self.chunks_logits = bool(settings.lora_rank) and self.shares_prompts
        # The memories of the prompts that were last sampled from, and the tensors that read them.
        self._memories: dict[tuple[int, ...], Params] = {}
        self._readers: Params = {}
        _spare_the_libraries_from_collection()

    def at(self, params: Params) -> Predictor:
        """The model with these tensors, until the next call."""
        self.tuning.bind(params)
        return self.predictor

    def sample(
        self,
        params: Params,
        prompts: Sequence[Tokens],
        streams: Sequence[Sequence[Stream]],
        sampling: Sampling,
    ) -> list[list[Sampled]]:
        """As `Predictor.roll_out`, but what was read of the prompts is kept for `gradient`."""
        self._memories, self._readers = {}, params
        memories = [*map(self.at(params).read, prompts)]
        self._memories = dict(zip(map(tuple, prompts), memories, strict=True))
        return self.predictor.roll_out(prompts, streams, sampling, memories)

    def log_probs(
        self,
        params: Params,
        prompt: Tokens,
        batches: Sequence[Sequence[Tokens]],
        temperature: float,
    ) -> list[Array]:
        """For each batch of completions, the log-probability of each token, end to end."""
        shared = self.at(params).read(prompt)
        return [self.predictor.score(prompt, rows, temperature, shared) for rows in batches]

    def gradient(
        self,
        params: Params,
        prompt: Tokens,
        batches: Sequence[tuple[Sequence[Tokens], Loss]],
        temperature: float,
    ) -> tuple[Params, list[Params]]:
        """The gradient of the batches' summed losses, and each loss's extras.

        One batch's activations are held at a time, yet the prompt has one backward pass. The
        batches treat its memory as an input, and collect what they owe it. Then the prompt runs
        alone, and settles that debt. A lone batch whose prompt has yet to be read goes along with
        it, which saves reading it twice.
        """
        xp, decoder = self.xp, self.predictor.decoder
        tops = [
            (rows, functools.partial(self._loss_of, rows, loss, temperature))
            for rows, loss in batches
        ]
        if self.recomputes and isinstance(decoder, SharedPromptDecoder):
            return Recomputation(decoder, self.tuning.bind, params).gradient(prompt, tops)
        totals: Params = {}

        def pull(f: Callable[[Params], tuple[Array, Params]], given: Params) -> Params:
            def objective(inputs: Params) -> tuple[Array, Params]:
                self.tuning.bind({name: inputs[name] for name in params})
                return f({name: inputs[name] for name in given})

            (_, extras), grads = xp.value_and_grad(objective, params | given)
            for name, grad in grads.items():
                totals[name] = xp.astype(grad, "float32") + totals.get(name, 0)
            xp.eval(totals, extras)
            return extras

        def run_rows(rows: Sequence[Tokens], top: Loss, given: Params) -> tuple[Array, Params]:
            memory = decoder.prefill(prompt) if shared is None else shared | given
            return top(decoder.features(prompt, memory, rows))

        def settle(_: Params) -> tuple[Array, Params]:
            memory = decoder.prefill(prompt)
            return sum(xp.sum(memory[name] * totals.pop(name)) for name in owed), {}

        is_current = all(self._readers.get(name) is x for name, x in params.items())
        shared = self._memories.get(tuple(prompt)) if is_current else None
        if shared is None and len(batches) > 1:
            shared = self.at(params).read(prompt)
        # Nothing is owed to the blocks below the first that trains.
        owed = {
            name: x
            for name, x in (shared or {}).items()
            if any(trained.startswith(name.partition("/")[0] + ".") for trained in params)
        }
        results = [pull(functools.partial(run_rows, *top), owed) for top in tops]
        if owed:
            pull(settle, {})
        return totals, results

    def _loss_of(
        self, completions: Sequence[Tokens], loss: Loss, temperature: float, features_nd: Array
    ) -> tuple[Array, Params]:
        """A token's log-probability depends on its own features alone. So under a frozen head,
        each chunk's slope is taken at once and its logits are let go, at no further cost."""
        xp, log_probs = self.xp, self.predictor.log_probs
        if not self.chunks_logits:
            tokens = [token for completion in completions for token in completion]
            return loss(log_probs(features_nd, tokens, temperature))
        fixed_nd, values, slopes = xp.stop_gradient(features_nd), [], list[Array]()
        for rows, targets in chunks(completions):
            # Adding 0 makes lazy MLX finish one chunk before it starts the next.
            chunk_nd = fixed_nd[rows] + (0 * slopes[-1][:1, :1] if slopes else 0)
            [value], [slope] = xp.vjp(
                lambda x_nd, targets=targets: [log_probs(x_nd, targets, temperature)],
                [chunk_nd],
                [xp.zeros([len(targets)]) + 1],
            )
            values.append(xp.stop_gradient(value))
            slopes.append(xp.stop_gradient(slope))
        moved_nd = xp.astype((features_nd - fixed_nd) * xp.concat(slopes), "float32")
        return loss(xp.concat(values) + xp.sum(moved_nd, 1))


@functools.cache
def _spare_the_libraries_from_collection() -> None:
    """Each full collection would walk their million objects, for half a second, every step."""
    gc.freeze()
