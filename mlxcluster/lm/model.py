"""`LanguageModel`: a model as a function of its trainable tensors."""

from collections.abc import Callable, Sequence

from mlxcluster.arrays import Array, Backend, Params
from mlxcluster.errors import InputError
from mlxcluster.lm.decoder import Tokens
from mlxcluster.lm.network import load_network
from mlxcluster.lm.predictor import Predictor
from mlxcluster.lm.settings import ModelSettings
from mlxcluster.lm.source import ModelSource
from mlxcluster.lm.tuning import AllWeights, Lora, Tuning

# From the log-probabilities of some completions' tokens, end to end: a sum, and any extras.
Loss = Callable[[Array], tuple[Array, Params]]


class LanguageModel:
    def __init__(
        self, source: ModelSource, settings: ModelSettings, xp: Backend, dtype: str
    ) -> None:
        self.xp = xp
        self.tuning: Tuning
        if rank := settings.lora_rank:
            network = load_network(source, xp, dtype, frozen=True)
            self.tuning = Lora(network, xp, source, dtype, rank, settings.lora_alpha)
        elif source.is_mlx_quantized:
            raise InputError(f"{source.name} is quantized, so it needs a --lora-rank above 0.")
        else:
            network = load_network(source, xp, "float32", frozen=False)
            self.tuning = AllWeights(network, xp, source, dtype)
        self.predictor = Predictor(network, source, xp, dtype)

    def at(self, params: Params) -> Predictor:
        """The model with these tensors, until the next call."""
        self.tuning.bind(params)
        return self.predictor

    def log_probs(
        self,
        params: Params,
        prompt: Tokens,
        batches: Sequence[Sequence[Tokens]],
        temperature: float,
    ) -> list[Array]:
        """For each batch of completions, the log-probability of each token, end to end."""
        shared, found = self.at(params).decoder.prefill(prompt), []
        for completions in batches:
            found.append(self.predictor.score(prompt, completions, temperature, shared))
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
                    shared = self.predictor.decoder.prefill(prompt)
                    debt = sum(xp.sum(x * totals.pop(n)) for n, x in shared.items() if n in totals)
                value, extras = loss(self.predictor.score(prompt, completions, temperature, shared))
                return value + debt, extras

            (_, extras), grads = xp.value_and_grad(objective, inputs)
            for name, grad in grads.items():
                totals[name] = xp.astype(grad, "float32") + totals.get(name, 0)
            xp.eval(totals, extras)
            results.append(extras)

        if len(batches) > 1:
            shared = self.at(params).decoder.prefill(prompt)
            for batch in batches[:-1]:
                differentiate(params | shared, *batch)
        differentiate(params, *batches[-1])
        return totals, results
