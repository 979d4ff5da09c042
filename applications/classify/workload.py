"""Image classification: the mean cross-entropy of the labels."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from applications.classify.card import Card
from applications.classify.settings import ClassifySettings
from mlxcluster.arrays import Backend, Host
from mlxcluster.arrays.random import Stream
from mlxcluster.data.images import ImageSet
from mlxcluster.data.pixels import jitter
from mlxcluster.models.classifiers import ImageBatch
from mlxcluster.models.segments import Fetch, SegmentedModel
from mlxcluster.training.sampler import Draw
from mlxcluster.training.segmented import SegmentedWorkload


class ClassifyWorkload(SegmentedWorkload):
    def __init__(
        self,
        model: SegmentedModel,
        xp: Backend,
        dtype: str,
        settings: ClassifySettings,
        data: ImageSet,
        held_out_rows: Sequence[int],
        card: Card,
    ) -> None:
        super().__init__(model, xp, dtype, settings.seed)
        self.settings, self.data, self.held_out_rows, self.card = (
            settings,
            data,
            held_out_rows,
            card,
        )

    def batch(self, draws: Sequence[Draw]) -> ImageBatch:
        rows, seed, augment = [d.example for d in draws], self.settings.seed, self.settings.augment
        pixels = self.data.train.pixels(rows)
        if augment != "none":
            chance = np.array([Stream(seed, "augment", d.position).uniform(3) for d in draws])
            pixels = jitter(pixels, chance, flip=augment == "shift-flip")
        return ImageBatch(self._standardize(pixels), self.data.train.labels[rows])

    def held_out(self, examples: Sequence[int]) -> ImageBatch:
        rows, images = [self.held_out_rows[i] for i in examples], self.data.held_out
        return ImageBatch(self._standardize(images.pixels(rows)), images.labels[rows])

    def save(self, fetch: Fetch, folder: Path) -> None:
        super().save(fetch, folder)
        self.card.save(folder)

    def _standardize(self, pixels: Host) -> Host:
        mean, std = (np.array(x, np.float32) * 255 for x in (self.card.mean, self.card.std))
        return np.ascontiguousarray((pixels - mean) / std)
