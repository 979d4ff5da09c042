"""Running a segmented model whole, and comparing it with a torch module."""

import numpy as np

from mlxcluster.models.segments import Context, run


def loss_and_gradients(model, xp, weights, batch, dtype="float32"):
    """On the host: the means of the sums, the mean loss's gradients, and the new buffers."""
    tensors = {name: xp.asarray(x) for name, x in weights.items()}

    def loss(trained):
        cast = {
            name: x if model.tensors[name].role == "buffer" else xp.astype(x, dtype)
            for name, x in (tensors | trained).items()
        }
        output = run(model.segments, Context(xp, batch, True), cast, None)
        return output.sums["loss"] / model.weight(batch), {**output.sums, **output.buffers}

    (_, extras), grads = xp.value_and_grad(loss, {n: tensors[n] for n in model.names("trainable")})
    buffers = {name: xp.to_host(extras.pop(name)) for name in model.names("buffer")}
    means = {name: float(x) / model.weight(batch) for name, x in extras.items()}
    return means, {name: xp.to_host(g) for name, g in grads.items()}, buffers


def held_out_means(model, xp, weights, batch):
    tensors = {name: xp.asarray(x) for name, x in weights.items()}
    output = run(model.segments, Context(xp, batch, False), tensors, None)
    assert not output.buffers
    return {name: float(x) / model.weight(batch) for name, x in output.sums.items()}


def start(model):
    return {name: model.initial(name) for name in model.tensors}


def distance(found, expected):
    """Between two sets of tensors, relative to the norm of the second."""
    assert found.keys() == expected.keys()
    gap = sum(np.square(found[name] - x).sum() for name, x in expected.items())
    return (gap / sum(np.square(x).sum() for x in expected.values())) ** 0.5
