"""`--model file.py:factory`: a user's own MLX or torch module, between our batches and losses."""

import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlxcluster.arrays import Array, Backend
from mlxcluster.data.labelled import ImageShape
from mlxcluster.errors import InputError, Misuse, did_you_mean
from mlxcluster.models import classifiers, decoder
from mlxcluster.models.blueprint import Blueprint, Layer, Scope
from mlxcluster.models.modules import backend_of, between, from_module
from mlxcluster.models.segments import SegmentedModel
from mlxcluster.paths import user_path
from mlxcluster.user_code import blame, import_file

_SPELLING = re.compile(r"(.+\.py)(?::(.*))?", re.IGNORECASE)


@dataclass(frozen=True)
class Factory:
    path: Path
    function: str

    @classmethod
    def named(cls, model: str) -> "Factory | None":
        """None where `model` is not spelled like one. The file is not run yet."""
        if not (match := _SPELLING.fullmatch(model)):
            return None
        if not (path := user_path(match[1])).is_file():
            raise InputError(f"The model file {match[1]} does not exist. Check --model.")
        if not match[2]:
            raise InputError(f"Name the function that makes the model: --model {match[1]}:NAME.")
        return cls(path.resolve(), match[2])

    def __str__(self) -> str:
        return f"{self.path}:{self.function}"

    def classifier(self, xp: Backend, seed: int, shape: ImageShape, classes: int) -> SegmentedModel:
        def read(scope: Scope, _: Array) -> Array:
            x_nhwc = classifiers.pixels(scope, None)
            return xp.transpose(x_nhwc, (0, 3, 1, 2)) if xp.name == "torch" else x_nhwc

        def score(scope: Scope, logits: Array) -> None:
            self._check(logits, (len(scope.batch.labels_n), classes))
            classifiers.score_classes(scope, logits)

        module = self._call(xp, seed, {"classes": classes, **shape._asdict()})
        return _between(read, module, score, classifiers.count_images)

    def language_model(
        self, xp: Backend, seed: int, tokens: int, vocabulary: int
    ) -> SegmentedModel:
        def read(scope: Scope, _: Array) -> Array:
            return xp.astype(xp.asarray(scope.batch.tokens_bt), "int64")

        def score(scope: Scope, logits: Array) -> None:
            self._check(logits, (*scope.batch.tokens_bt.shape, vocabulary))
            decoder.score_tokens(scope, decoder.with_targets(scope, logits))

        module = self._call(xp, seed, {"vocab_size": vocabulary, "seq_len": tokens})
        return _between(read, module, score, decoder.count_targets)

    def _call(self, xp: Backend, seed: int, facts: Mapping[str, int]) -> SegmentedModel:
        """The function is given those of the facts that it has a parameter for."""
        module = import_file(self.path, "model")
        if not callable(function := getattr(module, self.function, None)):
            raise InputError(
                f"{self.path} has no function or class {self.function}."
                + did_you_mean(self.function, vars(module))
            )
        known = {"backend": xp.name, **facts}
        parameters = inspect.signature(function).parameters
        for name, parameter in parameters.items():
            is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            if name not in known and parameter.default is parameter.empty and not is_variadic:
                raise InputError(
                    f"{self} asks for {name}, and can be given only {', '.join(known)}."
                )
        xp.seed(seed)
        try:
            made = function(**{name: known[name] for name in parameters if name in known})
        except (Exception, SystemExit) as error:
            raise InputError(f"{self} failed: {blame(error, self.path)}") from error
        try:
            backend = backend_of(made)
        except Misuse as error:
            raise InputError(f"{self} returned something else. {error}") from None
        if backend != xp.name:
            raise InputError(
                f"{self} made a model for {backend}, and this rank runs {xp.name}. Pass --backend "
                f"{backend}, or give it a parameter `backend` and make a model for either."
            )
        model = from_module(made)
        if not model.names("trainable"):
            raise InputError(f"{self} made a model that has no weights to train.")
        return model

    def _check(self, logits: Array, shape: tuple[int, ...]) -> None:
        found = tuple(getattr(logits, "shape", ()))
        if found[:-1] != shape[:-1] or found[-1] < shape[-1]:
            gave = f"shape {found}" if found else f"a {type(logits).__name__}"
            raise InputError(f"The model of {self} must give logits of shape {shape}, not {gave}.")


def _between(
    read: Layer, model: SegmentedModel, score: Layer, weight: Callable[[Any], float]
) -> SegmentedModel:
    ends = Blueprint(1)
    ends.segment("input", read)
    ends.segment("loss", score)
    return between(ends.segments[0], model, ends.segments[1], weight)
