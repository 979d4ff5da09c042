"""A classifier's `config.json`: what a program needs, beside the weights, in order to use it."""

import json
from dataclasses import asdict, dataclass, fields
from pathlib import Path

from mlxcluster.data.labelled import ImageShape
from mlxcluster.errors import InputError
from mlxcluster.lm.source import read_json

FORMAT = 1
FILE = "config.json"


@dataclass(frozen=True)
class Card:
    model_type: str
    image_shape: ImageShape
    classes: list[str]
    # By channel, of pixels from 0 to 1. The model takes (pixel - mean) / std.
    mean: list[float]
    std: list[float]

    def save(self, folder: Path) -> None:
        text = json.dumps({"format": FORMAT, **asdict(self)}, indent=2)
        (folder / FILE).write_text(text, encoding="utf-8")


def is_classifier(folder: Path) -> bool:
    return (folder / FILE).is_file() and "image_shape" in read_json(folder / FILE)


def read_card(folder: Path) -> Card:
    content = read_json(folder / FILE)
    if (found := content.pop("format", None)) != FORMAT:
        raise InputError(f"{folder / FILE} has format {found}, not {FORMAT}. Upgrade mlxcluster.")
    try:
        content["image_shape"] = ImageShape(*content["image_shape"])
        return Card(**{field.name: content[field.name] for field in fields(Card)})
    except (KeyError, TypeError) as error:
        raise InputError(f"{folder / FILE} has been changed. Restore the file.") from error
