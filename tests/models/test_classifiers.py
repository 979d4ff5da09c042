"""The classifiers against the same networks written with torch.nn, in torch's layouts."""

import functools
from collections import OrderedDict

import numpy as np
import pytest
import torch
from torch import nn

from mlxcluster.arrays import load_backend
from mlxcluster.errors import InputError
from mlxcluster.models.classifiers import ImageBatch, ImageShape, classifier
from tests.support import BACKENDS
from tests.support.segments import distance, held_out_means, loss_and_gradients, start


def named(**layers):
    return nn.Sequential(OrderedDict(layers))


def mlp(shape):
    return named(
        flat=nn.Flatten(),
        fc1=nn.Linear(np.prod(shape), 256),
        a=nn.ReLU(),
        fc2=nn.Linear(256, 128),
        b=nn.ReLU(),
        fc3=nn.Linear(128, 10),
    )


def lenet(shape):
    return named(
        conv1=nn.Conv2d(shape.channels, 6, 5, padding=2),
        a=nn.Sequential(nn.ReLU(), nn.MaxPool2d(2)),
        conv2=nn.Conv2d(6, 16, 5),
        b=nn.Sequential(nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
        fc1=nn.Linear(16 * 5 * 3, 120),
        c=nn.ReLU(),
        fc2=nn.Linear(120, 84),
        d=nn.ReLU(),
        fc3=nn.Linear(84, 10),
    )


def pooled():
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())


def vgg16(shape):
    layers, inputs = [], shape.channels
    for width in (64, 64, 0, 128, 128, 0, 256, 256, 256, 0, *(512, 512, 512, 0) * 2):
        if width:
            conv = nn.Conv2d(inputs, width, 3, padding=1, bias=False)
            layers, inputs = [*layers, conv, nn.BatchNorm2d(width), nn.ReLU()], width
        else:
            layers.append(nn.MaxPool2d(2))
    return named(features=nn.Sequential(*layers), pool=pooled(), classifier=nn.Linear(512, 10))


class Block(nn.Module):
    def __init__(self, inputs, width, stride, bottleneck):
        super().__init__()
        outputs, self.bottleneck = width * (4 if bottleneck else 1), bottleneck
        if bottleneck:
            self.conv1 = nn.Conv2d(inputs, width, 1, bias=False)
            self.conv2 = nn.Conv2d(width, width, 3, stride, 1, bias=False)
            self.conv3, self.bn3 = nn.Conv2d(width, outputs, 1, bias=False), nn.BatchNorm2d(outputs)
        else:
            self.conv1 = nn.Conv2d(inputs, width, 3, stride, 1, bias=False)
            self.conv2 = nn.Conv2d(width, width, 3, 1, 1, bias=False)
        self.bn1, self.bn2 = nn.BatchNorm2d(width), nn.BatchNorm2d(width)
        self.downsample = nn.Sequential()
        if inputs != outputs:
            conv = nn.Conv2d(inputs, outputs, 1, stride, bias=False)
            self.downsample = nn.Sequential(conv, nn.BatchNorm2d(outputs))

    def forward(self, x):
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))
        y = self.bn3(self.conv3(y.relu())) if self.bottleneck else y
        return (y + self.downsample(x)).relu()


def resnet(depths, bottleneck, shape):
    is_large, inputs, stages = shape.height > 64, 64, {}
    for stage, depth in enumerate(depths):
        blocks = []
        for i in range(depth):
            blocks.append(Block(inputs, 64 << stage, 2 if stage and not i else 1, bottleneck))
            inputs = (64 << stage) * (4 if bottleneck else 1)
        stages[f"layer{stage + 1}"] = nn.Sequential(*blocks)
    return named(
        conv1=nn.Conv2d(shape.channels, 64, *((7, 2, 3) if is_large else (3, 1, 1)), bias=False),
        bn1=nn.BatchNorm2d(64),
        a=nn.Sequential(nn.ReLU(), nn.MaxPool2d(3, 2, 1) if is_large else nn.Identity()),
        **stages,
        pool=pooled(),
        fc=nn.Linear(inputs, 10),
    )


# Images that are not square show axes that are swapped.
CASES = {
    "mlp": (mlp, ImageShape(6, 5, 3)),
    "lenet": (lenet, ImageShape(28, 21, 3)),
    "vgg16": (vgg16, ImageShape(32, 33, 1)),
    "resnet18": (functools.partial(resnet, (2, 2, 2, 2), False), ImageShape(66, 35, 3)),
    "resnet50": (functools.partial(resnet, (3, 4, 6, 3), True), ImageShape(16, 17, 3)),
}


@functools.lru_cache(maxsize=1)
def case(name):
    build, shape = CASES[name]
    model, random = classifier(name, shape, 10, seed=0), np.random.RandomState(0)
    weights = {  # Off the zeros and ones that would hide a bias or a whole branch.
        key: x + random.uniform(0.05, 0.2, x.shape).astype("float32") if x.ndim == 1 else x
        for key, x in start(model).items()
    }
    batch = ImageBatch(random.normal(size=(2, *shape)).astype("float32"), np.int32([3, 7]))
    with torch.device("meta"):
        oracle = build(shape)
    oracle.load_state_dict({k: torch.tensor(x) for k, x in weights.items()}, assign=True)
    x, labels = torch.tensor(batch.pixels_nhwc).permute(0, 3, 1, 2), torch.tensor([3, 7])
    held_out = nn.functional.cross_entropy(oracle.eval()(x), labels).item()
    loss = nn.functional.cross_entropy(logits := oracle.train()(x), labels)
    loss.backward()
    means = {"loss": loss.item(), "accuracy": (logits.argmax(1) == labels).float().mean().item()}
    grads = {key: x.grad.numpy() for key, x in oracle.named_parameters()}
    buffers = {key: x.numpy() for key, x in oracle.named_buffers() if "running" in key}
    return model, weights, batch, (held_out, means, grads, buffers)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", CASES)
def test_loss_gradients_and_running_statistics_match_torch_nn(name, backend):
    xp = load_backend(backend, "cpu")
    model, weights, batch, (held_out, *expected) = case(name)
    means, grads, buffers = loss_and_gradients(model, xp, weights, batch)
    assert means == pytest.approx(expected[0], rel=1e-4)
    # In a deep network, rounding flips a ReLU here and there.
    assert distance(grads, expected[1]) < (2e-2 if buffers else 1e-5)
    assert buffers.keys() == expected[2].keys()
    for key, x in buffers.items():
        np.testing.assert_allclose(x, expected[2][key], rtol=1e-4, atol=1e-5)
    assert held_out_means(model, xp, weights, batch)["loss"] == pytest.approx(held_out, rel=1e-4)


@pytest.mark.parametrize(("name", "published"), [("resnet18", 11689512), ("resnet50", 25557032)])
def test_at_imagenets_size_resnets_have_torchvisions_parameter_counts(name, published):
    model = classifier(name, ImageShape(224, 224, 3), 1000, seed=0)
    assert sum(model.tensors[key].size for key in model.names("trainable")) == published


def test_weights_depend_on_the_seed_alone():
    first, again, other = (classifier("lenet", ImageShape(28, 28, 1), 10, s) for s in (0, 0, 1))
    backwards = {name: again.initial(name) for name in reversed(again.tensors)}
    assert distance(backwards, start(first)) == 0
    assert distance(start(other), start(first)) > 1


def test_images_too_small_for_the_model_are_refused():
    with pytest.raises(InputError, match=r"vgg16 .* have 28 x 28\. Pass --image-size 32"):
        classifier("vgg16", ImageShape(28, 28, 1), 10, seed=0)
