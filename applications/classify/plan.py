"""From settings to a plan: the images, and a model that fits them."""

import logging
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

from applications.classify.card import Card, is_classifier, read_card
from applications.classify.settings import EPOCHS, LR, ClassifySettings
from applications.classify.workload import ClassifyWorkload
from applications.common import absolute, describe, fingerprints
from mlxcluster.arrays import Backend, Host
from mlxcluster.arrays.files import tensor_shapes
from mlxcluster.arrays.streamed import load_tensor
from mlxcluster.data.images import Images, holds_images, load_images
from mlxcluster.data.rows import spread
from mlxcluster.errors import InputError, did_you_mean
from mlxcluster.models.classifiers import CLASSIFIERS, classifier
from mlxcluster.models.factory import Factory
from mlxcluster.models.segments import SegmentedModel
from mlxcluster.paths import user_path
from mlxcluster.training.application import Plan
from mlxcluster.training.checkpoints import LATEST, pin
from mlxcluster.training.segmented import MODEL_FILE

log = logging.getLogger(__name__)

IMAGES_FOR_STATISTICS = 256


def fits(model: str | None, data: str | None) -> bool:
    """Whether a run is image classification, judged by the model, or else by the data."""
    if model is None or Factory.named(model):
        return data is not None and holds_images(data)
    return model.lower() in CLASSIFIERS or _checkpoint(model) is not None


def plan(given: ClassifySettings) -> Plan:
    factory, start, name = Factory.named(given.model), None, given.model.lower()
    if factory:
        name = factory.path.stem
    elif name not in CLASSIFIERS and not (start := _checkpoint(given.model)):
        raise InputError(
            f"--model {given.model} is no classifier. Pass {', '.join(CLASSIFIERS)}, a "
            f"checkpoint of one, or FILE.py:FUNCTION.{did_you_mean(name, CLASSIFIERS)}"
        )
    earlier = read_card(start) if start else None
    if earlier and (name := earlier.model_type) not in CLASSIFIERS:
        raise InputError(f"{start} is of your own model. To train it on, resume with -r.")

    data = load_images(
        given,
        side=given.image_size,
        shape=earlier.image_shape if earlier and not given.image_size else None,
        label_column=given.label_column,
    )
    shape, classes = data.train.shape, data.classes
    held_out = spread(len(data.held_out), given.val_examples)
    if given.val_examples != 0 and not held_out:
        log.warning("No image is held out, so nothing will be validated. That needs more of them.")
    card = Card(given.model if factory else name, shape, classes, *_statistics(data.train))
    model = factory or classifier(name, shape, len(classes), given.seed)
    if start and earlier and isinstance(model, SegmentedModel):
        model = _from_checkpoint(model, start, keep_head=earlier.classes == classes)
        if earlier.image_shape.channels == shape.channels:
            card = replace(card, mean=earlier.mean, std=earlier.std)

    if (augment := given.augment) == "auto":
        augment = "shift" if shape.channels == 1 else "shift-flip"
    settings = replace(
        given,
        model=str(factory or start or name),
        data=absolute(given.data),
        augment=augment,
        epochs=None if given.steps else given.epochs or EPOCHS,
        lr=LR[given.optimizer] if given.lr is None else given.lr,
    )

    def build(xp: Backend, dtype: str) -> ClassifyWorkload:
        if start:
            pin(start)
        if isinstance(made := model, Factory):
            made = made.classifier(xp, settings.seed, shape, len(classes))
        return ClassifyWorkload(made, xp, dtype, settings, data, held_out, card)

    counts, colour = Counter(data.train.labels.tolist()), "grey" if shape[2] == 1 else "colour"
    listed = [f"{label} ({counts[i]})" for i, label in enumerate(classes[:20])]
    return Plan(
        settings=settings,
        model_name=name,
        examples=len(data.train),
        examples_per_step=settings.batch_size,
        per_step_flag="--batch-size",
        updates_per_step=1,
        validation_examples=len(held_out),
        fingerprints=fingerprints(model, data.fingerprint),
        summary={
            "Model": describe(given.model, model)
            if isinstance(model, SegmentedModel)
            else given.model,
            "Data": f"{given.data}: {len(data.train)} training and {len(held_out)} held-out "
            f"images of {len(classes)} classes, {shape.width} x {shape.height}, {colour}",
        },
        step_summary=f"{settings.batch_size} images",
        preview={"Classes": ", ".join(listed) + ", ..." * (len(classes) > len(listed))},
        build=build,
        model=model if isinstance(model, SegmentedModel) else None,
    )


def _checkpoint(model: str) -> Path | None:
    folders = (user_path(model), user_path(model) / LATEST)
    return next((folder.resolve() for folder in folders if is_classifier(folder)), None)


def _statistics(images: Images) -> tuple[list[float], list[float]]:
    pixels = images.pixels(spread(len(images), IMAGES_FOR_STATISTICS))
    channels = [pixels[..., i] / 255 for i in range(images.shape.channels)]
    # Rounded, so that machines agree although their JPEG decoders differ a little.
    mean, std = (np.round([f(x) for x in channels], 2) for f in (np.mean, np.std))
    return mean.tolist(), np.maximum(std, 0.01).tolist()


def _from_checkpoint(model: SegmentedModel, folder: Path, *, keep_head: bool) -> SegmentedModel:
    """Layers that do not fit the new images or classes start afresh."""
    shapes = tensor_shapes(folder / MODEL_FILE)
    fresh = [name for name, tensor in model.tensors.items() if shapes.get(name) != tensor.shape]
    fresh += [] if keep_head else model.segments[-1].tensors
    if layers := dict.fromkeys(name.rpartition(".")[0] for name in fresh):
        log.info(f"The images or classes differ, so these start afresh: {', '.join(layers)}.")

    def initial(name: str) -> Host:
        return model.initial(name) if name in fresh else load_tensor(folder / MODEL_FILE, name)

    return replace(model, initial=initial)
