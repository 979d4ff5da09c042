"""`TextWorkload`: a language model that is being tuned, or this rank's layers of it."""

import abc
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import psutil

from applications.inputs import Inputs
from mlxcluster.algorithms.layout import NoRoom, RingLayout
from mlxcluster.algorithms.objective import Sums
from mlxcluster.algorithms.replica import Replica
from mlxcluster.arrays import Array, Backend, Params
from mlxcluster.collectives import Group
from mlxcluster.errors import FileUnavailable
from mlxcluster.lm import LanguageModel, Predictor, load_predictor
from mlxcluster.lm.all_weights import Fetched
from mlxcluster.lm.holding import NOTHING, Holding
from mlxcluster.lm.model import free_unused_models
from mlxcluster.lm.source import ModelSource
from mlxcluster.lm.weight_mapping import block_of
from mlxcluster.models.segments import Fetch, Tensor
from mlxcluster.training.application import Workload
from mlxcluster.training.checkpoints import pin

T = TypeVar("T")


class _Parts(NamedTuple):
    """What a rank loads."""

    model: Holding
    scorer: Holding | None = None  # None unless the rank is in one of a scorer's rings.


class TextWorkload(Workload):
    """It is its own objective."""

    keeps_records = True

    def __init__(
        self, inputs: Inputs[Any, Any], xp: Backend, dtype: str, scorer: ModelSource | None = None
    ) -> None:
        self._xp, self._dtype, self._scorer_source = xp, dtype, scorer
        self._source, self._tuned = inputs.chats.source, inputs.settings
        for source in filter(None, (self._source, scorer)):
            pin(Path(source.reference))
        self._parts: _Parts | None = None
        self._scorer: Predictor | None = None  # This rank's stage of a judge or a teacher.
        self._uncounted_bytes = 0.0
        self.objective = self

    def load(self, layout: RingLayout, group: Group) -> None:
        parts = _Parts(layout.holdings[group.rank])
        if layout.scorer and layout.scorer.ring_of(group.rank):
            parts = parts._replace(scorer=layout.scorer.holdings[group.rank])
        for rank, lack in enumerate(group.gather_json(self._lack(parts))):
            if lack:
                raise NoRoom(f"On {group.name(rank)}: {lack}")
        self._replica = replica = Replica(layout, group)
        if parts != self._parts:
            self._exchange_for(parts)
        self._model.predictor.join(replica.ring)
        self._budget = replica.budget(self._model.predictor, self._uncounted_bytes)
        self.owners = {} if self._tuned.lora_rank else self._owners(layout)

    @abc.abstractmethod
    def gradient_sums(self, params: Params, batch: Any) -> Sums: ...

    @property
    def initial_params(self) -> Mapping[str, Array]:
        return self._model.tuning.initial(self._tuned.seed)

    def initial(self) -> Fetch:
        return self._fetch(self.initial_params)

    def check_fleet(self, weights: Params, group: Group) -> None:
        self._replica.check(self._model.at(weights))

    def save(self, fetch: Fetch, folder: Path) -> None:
        self._model.tuning.save(Fetched(self.tensors, fetch, self._xp), folder)

    def saved(self, folder: Path) -> Fetch:
        return self._fetch(self._model.tuning.load(folder))

    def _lead(self, params: Params, work: Callable[[], T]) -> T:
        """`Replica.lead`, with these tensors on every stage."""
        self._model.at(params)
        return self._replica.lead(work)

    def _lack(self, parts: _Parts) -> str | None:
        """Why this rank cannot get its new layers, found while it can still save the old ones."""
        if self._parts not in (None, parts):
            try:
                for source, part in zip((self._source, self._scorer_source), parts, strict=True):
                    if source and part:
                        source.fetch_blocks([*part.blocks, *[None] * part.ends])
            except FileUnavailable as error:
                return str(error)
        return None

    def _exchange_for(self, parts: _Parts) -> None:
        if self._parts is None:
            self._load_parts(parts)
            self._uncounted_bytes = self._beyond_the_estimate() * (self._xp.device == "cpu")
        else:
            try:
                self._unload()  # There may be no room for the old layers beside the new.
                free_unused_models()
                self._load_parts(parts)
            except BaseException:  # Such as a second loss. A model with no layers can still save.
                self._load_parts(_Parts(NOTHING))
                raise

    def _load_parts(self, parts: _Parts) -> None:
        self._scorer = None
        if (source := self._scorer_source) and (own := parts.scorer):
            self._scorer = load_predictor(source, self._xp, self._dtype, own.blocks, ends=own.ends)
        self._load(parts.model)
        self._parts = parts

    def _load(self, holding: Holding) -> None:
        self._model = LanguageModel(
            self._source, self._tuned, self._xp, self._dtype, holding.blocks, ends=holding.ends
        )
        self.tensors = {name: Tensor(shape) for name, shape in self._model.tuning.shapes.items()}

    def _unload(self) -> None:
        del self._model
        self._scorer = None

    def _beyond_the_estimate(self) -> float:
        """Such as a model that a reward function has loaded."""
        layout, rank = self._replica.layout, self._replica.group.rank
        stage = self._replica.footprint.of(self._replica.holding)
        counted = layout.nodes[rank].process_bytes + stage.frozen
        if layout.scorer and not stage.scorer:
            counted += layout.scorer.footprint.of(layout.scorer.holdings[rank]).frozen
        return max(0.0, psutil.Process().memory_info().rss - counted)

    def _owners(self, layout: RingLayout) -> dict[str, int]:
        """The ends have none if every stage reads them."""
        ranks: dict[int | None, int] = {
            block: rank for rank, holding in enumerate(layout.holdings) for block in holding.blocks
        }
        if not self._model.predictor.stage.blocks_read_ends:
            ranks[None] = layout.rings[0][0]
        return {name: ranks[block] for name in self.tensors if (block := block_of(name)) in ranks}

    def _fetch(self, params: Mapping[str, Array]) -> Fetch:
        return lambda name: self._xp.to_host(params[name])
