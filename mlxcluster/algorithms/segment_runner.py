"""Forward and backward passes over some of a model's segments.

No activation is kept between calls: `backward` recomputes its segments' forward pass. That costs a
third more arithmetic, and is what lets a gradient cross from one rank, or framework, to another.
"""

from collections.abc import Iterable, Mapping, Sequence

from mlxcluster.algorithms.objective import Sums
from mlxcluster.arrays import Array, Backend, Params
from mlxcluster.collectives import Group
from mlxcluster.models.segments import Context, Mixture, Output, Segment, SegmentedModel, run

Chain = Sequence[Segment | Mixture]
_INPUT = "<input>"


class SegmentRunner:
    """An `Objective` whose batches are `Context`s."""

    def __init__(self, model: SegmentedModel, xp: Backend, dtype: str) -> None:
        self.model, self.xp, self.dtype = model, xp, dtype
        self.frozen: Params = {}  # Loaded on first use, so a rank holds only those that it runs.
        self._has_agreed = False

    def agree_on_frozen(self, group: Group) -> None:
        """If ranks initialized their own frozen weights, broadcast an existing member's."""
        model, names = self.model, sorted(self.model.names("frozen"))
        agreed = group.gather_json(self._has_agreed)
        if model.overwrite and group.size > 1 and not all(agreed):
            root = agreed.index(any(agreed))
            for name in names:
                model.overwrite(name, group.broadcast(model.initial(name), root=root))
        self._has_agreed = True

    def gradient_sums(self, params: Params, batch: Context) -> Sums:
        sums, _ = self.backward(self.model.segments, params, batch, None, None)
        return sums._replace(weight=self.weight(batch))

    def weight(self, context: Context) -> float:
        return float(self.model.weight(context.batch))

    def forward(
        self, chain: Chain, weights: Params, context: Context, x: Array | None
    ) -> tuple[Array | None, dict[str, float]]:
        """The chain's output, and its sums."""
        y, sums, _ = self._run(chain, context, self.tensors(names_in(chain), weights), x)
        self.xp.eval(dict(sums), [] if y is None else y)
        return y, {name: float(total) for name, total in sums.items()}

    def backward(
        self, chain: Chain, weights: Params, context: Context, x: Array | None, dy: Array | None
    ) -> tuple[Sums, Array | None]:
        """The chain's sums, with no weight, and the cotangent of `x`, given the output's `dy`."""
        xp, specs = self.xp, self.model.tensors
        tensors = self.tensors(names_in(chain), weights)
        inputs = {name: w for name, w in tensors.items() if specs[name].role == "trainable"}
        if x is not None and "float" in xp.dtype(x):
            inputs[_INPUT] = x

        def loss(inputs: Params) -> tuple[Array, Params]:
            y, sums, buffers = self._run(chain, context, tensors | inputs, inputs.get(_INPUT, x))
            total = sums.get("loss", xp.zeros(()))
            if dy is not None:
                total = total + xp.astype(xp.sum(y * dy), "float32")
            return total, {**sums, **buffers}

        (_, extras), grads = xp.value_and_grad(loss, inputs) if inputs else (loss({}), {})
        dx = grads.pop(_INPUT, None)
        grads = {name: xp.astype(g, "float32") for name, g in grads.items()}
        shifts = {
            name: (xp.astype(new, "float32") - tensors[name]) * self.weight(context)
            for name, new in extras.items()
            if name in specs
        }
        xp.eval(grads, extras, shifts, [] if dx is None else dx)
        scalars = {name: float(total) for name, total in extras.items() if name not in specs}
        return Sums(grads, scalars, 0.0, shifts), dx

    def tensors(self, names: Iterable[str], weights: Mapping[str, Array]) -> Params:
        """The named tensors in the dtypes that segments expect."""
        found = {}
        for name in names:
            if name not in weights and name not in self.frozen:
                self.frozen[name] = self.narrow(self.xp.asarray(self.model.initial(name)))
                self.xp.eval(self.frozen[name])
            x = weights[name] if name in weights else self.frozen[name]
            found[name] = x if self.model.tensors[name].role == "buffer" else self.narrow(x)
        return found

    def narrow(self, x: Array) -> Array:
        return self.xp.astype(x, self.dtype)

    def _run(self, chain: Chain, context: Context, tensors: Params, x: Array | None) -> Output:
        return run(chain, context._replace(dtype=self.dtype), tensors, x)


def names_in(chain: Chain) -> list[str]:
    return list(dict.fromkeys(name for segment in chain for name in segment.tensors))
