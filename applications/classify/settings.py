"""The settings of `--algo classify`."""

from dataclasses import dataclass
from typing import Literal

from applications.common import redeclare
from mlxcluster.data.source import SplitSettings
from mlxcluster.settings import setting
from mlxcluster.training.settings import TrainSettings

EPOCHS = 20.0
LR = {"adamw": 1e-3, "sgd": 0.1}


@dataclass(frozen=True, kw_only=True)
class ClassifySettings(SplitSettings, TrainSettings):
    """Classifying."""

    model: str = setting(
        "lenet",
        "lenet, mlp, resnet18, resnet50, vgg16, a checkpoint of one, or FILE.py:FUNCTION.",
        metavar="NAME",
    )
    data: str | None = setting(
        None,
        "A folder of IDX or CIFAR files, a folder with a folder of images for each class, "
        "Parquet, or a hub data set. By default MNIST from the hub.",
        metavar="SOURCE",
    )
    label_column: str | None = setting(
        None, "In Parquet. By default label, labels, fine_label or class.", metavar="NAME"
    )
    image_size: int | None = setting(
        None,
        "Scale and crop to a square of this side. By default the images' own size, up to 224.",
        at_least=1,
        at_most=2048,
    )
    augment: Literal["auto", "none", "shift", "shift-flip"] = setting(
        "auto", "Move, or also mirror, each training image. auto mirrors only colour images."
    )
    batch_size: int = setting(
        64, "Images in a step, over all ranks together.", at_least=1, at_most=65536
    )
    val_examples: int | None = setting(
        None, "Held-out images to validate on; 0 for none. By default all.", at_least=0
    )
    epochs: float | None = redeclare(
        "epochs", None, f"Passes over the data, instead of --steps. By default {EPOCHS:g}."
    )
    lr: float | None = redeclare(
        "lr", None, "Peak learning rate. By default 1e-3 with adamw and 0.1 with sgd."
    )
    val_steps: int = redeclare("val_steps", 200)
    checkpoint_steps: int = redeclare("checkpoint_steps", 200)
