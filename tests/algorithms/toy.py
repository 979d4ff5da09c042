"""A small language model with a tied head, a frozen matrix and a mixture of experts.

It is written twice: as segments, and as plain torch with torch's optimizers, to be the oracle.
"""

import functools
import importlib.util
import time

import numpy as np
import torch

from mlxcluster.algorithms import Setup, Source, make_algorithm
from mlxcluster.algorithms.layout import Layout
from mlxcluster.algorithms.nodes import measure, node_probe
from mlxcluster.algorithms.segment_runner import SegmentRunner
from mlxcluster.algorithms.settings import ParallelSettings
from mlxcluster.models.segments import (
    Context,
    Cost,
    Expert,
    Mixture,
    Output,
    Routing,
    Segment,
    SegmentedModel,
    Tensor,
)
from tests.support.backends import on_the_cpu
from tests.support.ranks import on_ranks

VOCAB, WIDTH, LENGTH, EXPERTS, BALANCE, CLIP = 11, 8, 5, 5, 0.05, 0.45
_OTHER = "mlx" if importlib.util.find_spec("mlx") else "torch"
MIXED = [_OTHER, "torch", _OTHER]
# A GPU keeps its state in flat buffers, and a CPU does not.
WITH_GPUS = [f"{_OTHER}-as-gpu", "torch", "torch-as-gpu"]
TENSORS = {
    "embed": Tensor((VOCAB, WIDTH)),
    "dense.0.weight": Tensor((WIDTH, WIDTH)),
    "dense.0.fixed": Tensor((WIDTH, WIDTH), "frozen"),
    "router": Tensor((WIDTH, EXPERTS)),
    **{f"experts.{e}.weight": Tensor((WIDTH, WIDTH)) for e in range(EXPERTS)},
    "gain": Tensor(()),
}
_rng = np.random.default_rng(0)
START = {n: np.asarray(_rng.normal(size=t.shape) * 0.4, "float32") for n, t in TENSORS.items()}
# Each token follows from the one before. Rows have 1 to 5 that count, and so unequal weights.
ROWS = (_rng.integers(VOCAB, size=(64, 1)) + 3 * np.arange(LENGTH + 1)).astype("int32") % VOCAB
MASKS = (np.arange(LENGTH) <= _rng.integers(LENGTH, size=(64, 1))).astype("float32")
SHUNNED = np.float32([0, 0, 0, 0, -100])  # The last expert never gets a token.


def embed(context, tensors, _):
    xp, rows = context.xp, ROWS[context.batch]
    x = xp.take(tensors["embed"], xp.asarray(rows[:, :-1].reshape(-1)))
    return Output(x.reshape(len(rows), LENGTH, WIDTH))


def dense(context, tensors, x):
    return Output(
        x + context.xp.softmax(x @ (tensors["dense.0.weight"] + tensors["dense.0.fixed"]))
    )


def route(context, tensors, x):
    xp, tokens = context.xp, x.reshape(-1, WIDTH)
    odds = xp.softmax(xp.astype(tokens @ tensors["router"], "float32") + xp.asarray(SHUNNED))
    choices = xp.asarray(np.argsort(-xp.to_host(odds), kind="stable")[:, :2].astype("int32"))
    use = xp.sum(odds.reshape(-1, LENGTH, EXPERTS), 1) / LENGTH
    balance = xp.sum(xp.sum(use * use, 1) * xp.asarray(MASKS[context.batch].sum(1)))
    return Routing(x, tokens, choices, xp.take_along(odds, choices), {"loss": BALANCE * balance})


def expert(name, context, tensors, rows):
    return context.xp.softmax(rows @ tensors[name])


def head(context, tensors, x):
    xp, targets = context.xp, ROWS[context.batch][:, 1:].reshape(-1, 1)
    logits = x.reshape(-1, WIDTH) @ tensors["embed"].T * (1 + tensors["gain"])
    scores = xp.log_softmax_at(xp.astype(logits, "float32"), xp.asarray(targets))
    return Output(None, {"loss": -xp.sum(scores * xp.asarray(MASKS[context.batch].reshape(-1)))})


COST = Cost(flops=100, activations=3 * LENGTH * WIDTH, output=LENGTH * WIDTH)
_names = [f"experts.{e}.weight" for e in range(EXPERTS)]
MODEL = SegmentedModel(
    TENSORS,
    [
        Segment("embed", ("embed",), embed, COST),
        Segment("dense", ("dense.0.weight", "dense.0.fixed"), dense, COST),
        Mixture(
            "mixture",
            ("router",),
            route,
            [Expert((name,), functools.partial(expert, name)) for name in _names],
            COST,
        ),
        Segment("head", ("embed", "gain"), head, COST),
    ],
    initial=lambda name: START[name].copy(),
    weight=lambda batch: MASKS[batch].sum(),
)
TRAINABLE = MODEL.names("trainable")


def examples_of(step, batch_size):
    return (np.arange(batch_size) + (step - 1) * batch_size) % len(ROWS)


def torch_loss(w, examples):
    rows, masks = torch.tensor(ROWS[examples]).long(), torch.tensor(MASKS[examples])
    x = w["embed"][rows[:, :-1]]
    x = x + (x @ (w["dense.0.weight"] + w["dense.0.fixed"])).softmax(-1)
    odds = (x @ w["router"] + torch.tensor(SHUNNED)).softmax(-1)
    gates = odds * (odds >= odds.topk(2).values[..., 1:])
    x = x + sum(gates[..., e, None] * (x @ w[_names[e]]).softmax(-1) for e in range(EXPERTS))
    logits = x @ w["embed"].T * (1 + w["gain"])
    losses = torch.nn.functional.cross_entropy(logits.mT, rows[:, 1:], reduction="none")
    balance = odds.mean(1).square().sum(1) @ masks.sum(1)
    return ((losses * masks).sum() + BALANCE * balance) / masks.sum()


class Oracle:
    def __init__(self, optimizer="sgd", lr=0.1):
        self.weights = {n: torch.tensor(x, requires_grad=n in TRAINABLE) for n, x in START.items()}
        self.trained = [self.weights[name] for name in TRAINABLE]
        kind, options = (torch.optim.SGD, {"momentum": 0.5})
        if optimizer == "adamw":
            kind, options = torch.optim.AdamW, {"eps": 1e-6}
        self.optimizer = kind(self.trained, lr=lr, weight_decay=0.01, **options)

    def gradient(self, examples):
        loss = torch_loss(self.weights, examples)
        return loss.item(), torch.autograd.grad(loss, self.trained)

    def apply(self, grads, trust=1.0):
        for weight, grad in zip(self.trained, grads, strict=True):
            weight.grad = grad.clone()
        norm = torch.nn.utils.clip_grad_norm_(self.trained, CLIP).item()
        for weight in self.trained:
            weight.grad *= trust
        self.optimizer.step()
        return norm

    def step(self, examples):
        loss, grads = self.gradient(examples)
        return loss, self.apply(grads)

    def check(self, weights, atol=1e-5):
        for name in TRAINABLE:
            expected = self.weights[name].detach()
            np.testing.assert_allclose(weights[name], expected, atol=atol, err_msg=name)


class Rank:
    """A rank's algorithm, with the least of a loop around it."""

    def __init__(
        self, group, backend=None, *, batch_size=7, lr=0.1, dtype="float32", model=MODEL, **settings
    ):
        self.group, self.xp = group, on_the_cpu(backend or group.backend)
        usual = {"optimizer": "sgd", "momentum": 0.5, "adam_eps": 1e-6, "weight_decay": 0.01}
        how = ParallelSettings(**usual | {"max_grad_norm": CLIP} | settings)
        nodes = node_probe(group, self.xp, measure(self.xp))(how.parallel in ("mp", "pipeline"))
        self.setup = Setup(
            layout=Layout(how, nodes, [], []),
            objective=SegmentRunner(model, self.xp, dtype),
            tensors=model.tensors,
            xp=self.xp,
            examples=batch_size,
            dtype=dtype,
        )
        self.algorithm = make_algorithm(self.setup, group)
        self.state = self.algorithm.start(Source(model.initial, {}, 0) if not group.rank else None)
        self.rate, self.delay_s, self.updates, self.taken = lr, 0.0, [], []

    def lr(self, step):
        return self.rate

    def batch(self, step, examples, weights):
        time.sleep(self.delay_s * len(examples))
        self.taken.append((step, len(examples)))
        return Context(self.xp, examples_of(step, self.setup.examples)[list(examples)], True)

    def progress(self, step, metrics):
        pass

    def train(self, until):
        while len(self.updates) < until:
            steps = self.algorithm.round(len(self.updates) + 1, until)
            self.state, updates = self.algorithm.advance(self.state, steps, self)
            self.updates += updates
        return self

    def validate(self, examples):
        return self.algorithm.evaluate(
            self.state, examples, lambda p: Context(self.xp, list(p), False)
        )

    def whole(self, moment=None):
        found = {}

        def read(source):
            fetch = source.moments[moment] if moment else source.tensor
            found.update({name: fetch(name) for name in TRAINABLE})

        self.algorithm.gather_state(self.state, None if self.group.rank else read)
        return found

    def metric(self, name):
        return [update.metrics[name] for update in self.updates]


def on_fleet(work, backends=MIXED, **options):
    """`work(rank)` on each, by rank."""

    def main(group):
        rank = Rank(group, backends[group.rank], **options)
        try:
            return work(rank)
        finally:
            rank.algorithm.close()

    return on_ranks(len(backends), main, backends=backends)
