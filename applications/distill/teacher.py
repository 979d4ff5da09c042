"""The teacher: found and checked against the student, and then scoring on its ranks."""

import itertools
import logging
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from applications.distill.settings import DistillSettings
from mlxcluster.algorithms.replica import Replica
from mlxcluster.algorithms.shares import Shares
from mlxcluster.collectives import Group
from mlxcluster.errors import InputError
from mlxcluster.lm import ChatEncoder, Predictor, Tokenizer, find_model
from mlxcluster.lm.datum import Datum
from mlxcluster.lm.source import ModelSource

log = logging.getLogger(__name__)

# For an id of the student's padding that the teacher has no row for. Nothing after it is scored.
UNKNOWN_LOG_PROB = -20.0


class Sample(NamedTuple):
    prompt: tuple[int, ...]
    completion: tuple[int, ...]


def find_teacher(settings: DistillSettings, student: ChatEncoder) -> ModelSource:
    if not settings.teacher:
        raise InputError(
            "--algo distill needs --teacher: a larger model with the student's vocabulary, such "
            "as HuggingFaceTB/SmolLM2-1.7B-Instruct for the default one."
        )
    source = find_model(settings.teacher, flag="--teacher")
    if settings.teacher_quantize:
        bits = None if settings.teacher_quantize == "none" else int(settings.teacher_quantize)
        if bits and source.is_stored_quantized:
            raise InputError(f"{source.name} is already quantized. Drop --teacher-quantize.")
        source = replace(source, quantize=bits)
    tokenizer = Tokenizer(source)
    _require_one_vocabulary(student.tokenizer.pieces(), tokenizer.pieces(), source.name)
    if missed := sorted(tokenizer.stop_tokens - student.tokenizer.end_tokens):
        log.warning(
            f"The teacher may end a reply with {tokenizer.show(missed)}, at which the student does "
            "not stop. Add it to eos_token_id in the student's generation_config.json."
        )
    return source


def _require_one_vocabulary(ours: dict[int, str], theirs: dict[int, str], teacher: str) -> None:
    if differing := [i for i in ours.keys() | theirs.keys() if ours.get(i) != theirs.get(i)]:
        first = min(differing)
        student_has, teacher_has = (
            repr(x[first]) if first in x else "unused" for x in (ours, theirs)
        )
        raise InputError(
            f"The teacher {teacher} has another vocabulary than the student, in {len(differing):,} "
            f"ids: {first} is {teacher_has} to the teacher and {student_has} to the student. Pass "
            "a --teacher of the student's family, or train on its answers with --algo sft."
        )


class Teacher:
    """All ranks make theirs together. One that holds none of the teacher has no predictor."""

    def __init__(
        self,
        replica: Replica,
        predictor: Predictor | None,
        settings: DistillSettings,
        uncounted_bytes: float,
    ) -> None:
        self._replica, self._predictor, self._temperature = replica, predictor, settings.temperature
        self._known_ids = replica.footprint.demand.source.vocabulary_size or float("inf")
        if predictor:
            predictor.join(replica.ring, "teacher")
            self._budget = replica.budget(predictor, uncounted_bytes)
        # Asynchronous ranks each have the whole teacher, and wait for no other.
        self._copies = Group() if settings.is_asynchronous else replica.firsts
        self._shares: dict[int, Shares] = {}  # By the number of samples.

    def check(self) -> None:
        self._replica.check(self._predictor)

    def score(self, samples: Sequence[Sample]) -> dict[Sample, list[float]]:
        """The log-probabilities of the completions' tokens. All ranks ask, and all get them."""
        found = self._replica.lead(lambda: self._score_in_shares(samples))
        return dict(zip(samples, found, strict=True))

    def _score_in_shares(self, samples: Sequence[Sample]) -> list[list[float]]:
        """Each copy of the teacher takes a share by its speed, and scores a repeated one once."""
        copies, count = self._copies, len(samples)
        shares = self._shares.setdefault(count, Shares(count, copies.size))
        mine, began = [samples[i] for i in shares.of(copies.rank)], time.perf_counter()
        found = {}
        if mine:
            found = self._budget.shrinking("scoring", self._log_probs, [*dict.fromkeys(mine)])
        sample_s = (time.perf_counter() - began) / len(mine) if mine else 0.0
        reports = copies.gather_json([[found[sample] for sample in mine], sample_s])
        shares.observe([seconds for _, seconds in reports])
        return [log_probs for theirs, _ in reports for log_probs in theirs]

    def _log_probs(self, samples: Sequence[Sample]) -> dict[Sample, list[float]]:
        assert self._predictor
        data = [Datum.completing(x.prompt, self._readable(x.completion)) for x in samples]
        rows = self._budget.to_score(
            max(len(x.prompt) for x in samples), max(len(x.completion) for x in samples)
        )
        found = self._predictor.log_probs(data, self._temperature, rows)
        return {
            sample: [*log_probs.tolist(), UNKNOWN_LOG_PROB][: len(sample.completion)]
            for sample, log_probs in zip(samples, found, strict=True)
        }

    def _readable(self, tokens: Sequence[int]) -> list[int]:
        return list(itertools.takewhile(lambda token: token < self._known_ids, tokens))
