"""Image classifiers, under torchvision's names and layouts. They adapt to the images' shape.

LeNet-5 (LeCun et al., 1998) has ReLU and max pooling, as is usual today. VGG-16 (Simonyan and
Zisserman, 2015) has batch norm and one linear layer after an average pool. ResNets (He et al.,
2016) keep the resolution of small images in their stem, and their blocks start as the identity.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from mlxcluster.arrays import Array, Host
from mlxcluster.data.labelled import ImageShape
from mlxcluster.errors import InputError
from mlxcluster.models.blueprint import Blueprint, Layer, Scope, chain, relu, residual
from mlxcluster.models.segments import SegmentedModel

SMALL_IMAGE = 64


class ImageBatch(NamedTuple):
    pixels_nhwc: Host  # float32
    labels_n: Host  # int32


def classifier(name: str, shape: ImageShape, classes: int, seed: int) -> SegmentedModel:
    declare, least_side = CLASSIFIERS[name]
    if min(shape.height, shape.width) < least_side:
        raise InputError(
            f"{name} needs images of at least {least_side} x {least_side} pixels, and these have "
            f"{shape.width} x {shape.height}. Pass --image-size {least_side}."
        )
    net = Blueprint(shape.height * shape.width)
    declare(net, shape, classes)
    return net.model(seed, count_images)


def count_images(batch: ImageBatch) -> float:
    return len(batch.labels_n)


def pixels(scope: Scope, _: Array) -> Array:
    return scope.xp.asarray(scope.batch.pixels_nhwc)


def score_classes(scope: Scope, logits_nc: Array) -> None:
    xp = scope.xp
    logits_nc, labels_n = xp.astype(logits_nc, "float32"), xp.asarray(scope.batch.labels_n)
    scope.sums["loss"] = -xp.sum(xp.log_softmax_at(logits_nc, labels_n[:, None]))
    is_right = xp.argmax(xp.stop_gradient(logits_nc)) == labels_n
    scope.sums["accuracy"] = xp.sum(xp.astype(is_right, "float32"))


def _mlp(net: Blueprint, shape: ImageShape, classes: int) -> None:
    net.positions = 1
    net.segment("fc1", pixels, _flatten, _hidden(net, "fc1", math.prod(shape), 256))
    net.segment("fc2", _hidden(net, "fc2", 256, 128))
    net.segment("fc3", _head(net, "fc3", 128, classes))


def _lenet(net: Blueprint, shape: ImageShape, classes: int) -> None:
    # Pooling before the ReLU gives the same result for a quarter of its work.
    conv1 = net.conv("conv1", shape.channels, 6, 5, bias=True)
    net.segment("conv1", pixels, conv1, net.max_pool(2, 2), relu)
    net.positions = (shape.height // 2 - 4) * (shape.width // 2 - 4)
    conv2 = net.conv("conv2", 6, 16, 5, padding=0, bias=True)
    net.segment("conv2", conv2, net.max_pool(2, 2), relu)
    features, net.positions = 16 * (shape.height // 4 - 2) * (shape.width // 4 - 2), 1
    net.segment("fc1", _flatten, _hidden(net, "fc1", features, 120))
    net.segment("fc2", _hidden(net, "fc2", 120, 84))
    net.segment("fc3", _head(net, "fc3", 84, classes))


def _vgg16(net: Blueprint, shape: ImageShape, classes: int) -> None:
    index, inputs = 0, shape.channels
    for width, depth in ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3)):
        for i in range(depth):
            name = f"features.{index}"
            layers: list[Layer] = [pixels] if index == 0 else []
            layers += [net.conv(name, inputs, width, 3)]
            layers += [net.batch_norm(f"features.{index + 1}", width), relu]
            if i == depth - 1:
                layers.append(net.max_pool(2, 2))
            net.segment(name, *layers)
            index, inputs = index + 3 + (i == depth - 1), width
    net.segment("classifier", _average, _head(net, "classifier", inputs, classes))


def _resnet(
    net: Blueprint, shape: ImageShape, classes: int, *, depths: tuple[int, ...], bottleneck: bool
) -> None:
    if max(shape.height, shape.width) <= SMALL_IMAGE:
        stem = [net.conv("conv1", shape.channels, 64, 3), net.batch_norm("bn1", 64), relu]
    else:
        net.positions //= 4
        stem = [net.conv("conv1", shape.channels, 64, 7, stride=2), net.batch_norm("bn1", 64), relu]
        stem.append(net.max_pool(3, 2, 1))
    net.segment("conv1", pixels, *stem)

    inputs = 64
    for stage, depth in enumerate(depths):
        width = 64 << stage
        for i in range(depth):
            stride = 2 if stage and not i else 1
            if bottleneck:
                convolutions = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
            else:
                convolutions = [(width, 3, stride), (width, 3, 1)]
            _block(net, f"layer{stage + 1}.{i}", inputs, convolutions)
            inputs = convolutions[-1][0]
    net.segment("fc", _average, _head(net, "fc", inputs, classes))


def _block(net: Blueprint, path: str, inputs: int, convs: list[tuple[int, int, int]]) -> None:
    """Each convolution is given as its outputs, size and stride."""
    layers: list[Layer] = []
    width, total_stride = inputs, 1
    for i, (outputs, size, stride) in enumerate(convs, 1):
        is_last = i == len(convs)
        net.positions //= stride * stride
        layers.append(net.conv(f"{path}.conv{i}", width, outputs, size, stride=stride))
        layers.append(net.batch_norm(f"{path}.bn{i}", outputs, scale=0.0 if is_last else 1.0))
        layers += [] if is_last else [relu]
        width, total_stride = outputs, total_stride * stride
    shortcut = None
    if total_stride > 1 or width != inputs:
        shortcut = chain(
            net.conv(f"{path}.downsample.0", inputs, width, 1, stride=total_stride),
            net.batch_norm(f"{path}.downsample.1", width),
        )
    net.segment(path, residual(chain(*layers), shortcut), relu)


def _hidden(net: Blueprint, path: str, inputs: int, outputs: int) -> Layer:
    return chain(net.linear(path, inputs, outputs, math.sqrt(2 / inputs)), relu)


def _head(net: Blueprint, path: str, inputs: int, classes: int) -> Layer:
    net.positions = 1
    return chain(net.linear(path, inputs, classes, math.sqrt(1 / (3 * inputs))), score_classes)


def _flatten(scope: Scope, x_nhwc: Array) -> Array:
    """In torch's order, which the next layer's weights follow."""
    return scope.xp.transpose(x_nhwc, (0, 3, 1, 2)).reshape(x_nhwc.shape[0], -1)


def _average(scope: Scope, x_nhwc: Array) -> Array:
    n, height, width, channels = x_nhwc.shape
    return scope.xp.sum(x_nhwc.reshape(n, -1, channels), 1) / (height * width)


# With the least side that leaves batch norm more than one value, even of a lone image.
CLASSIFIERS: dict[str, tuple[Callable[[Blueprint, ImageShape, int], None], int]] = {
    "lenet": (_lenet, 12),
    "mlp": (_mlp, 1),
    "resnet18": (functools.partial(_resnet, depths=(2, 2, 2, 2), bottleneck=False), 16),
    "resnet50": (functools.partial(_resnet, depths=(3, 4, 6, 3), bottleneck=True), 16),
    "vgg16": (_vgg16, 32),
}
