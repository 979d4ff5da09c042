"""`TextWorkload`: a language model that is being tuned, or this rank's layers of it."""

import abc
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import psutil

from applications.inputs import Inputs
from mlxcluster.algorithms.layout import Layout, NoRoom
from mlxcluster.algorithms.objective import Sums
from mlxcluster.algorithms.replica import Replica
from mlxcluster.arrays import Array, Backend, Params
from mlxcluster.collectives import Group
from mlxcluster.errors import FileUnavailable
from mlxcluster.lm import LanguageModel
from mlxcluster.lm.all_weights import Fetched
from mlxcluster.lm.holding import NOTHING, Holding
from mlxcluster.lm.model import free_unused_models
from mlxcluster.lm.weight_mapping import block_of
from mlxcluster.models.segments import Fetch, Tensor
from mlxcluster.training.application import Workload
from mlxcluster.training.checkpoints import pin

T = TypeVar("T")


class TextWorkload(Workload):
    """It is its own objective."""

    keeps_records = True

    def __init__(self, inputs: Inputs[Any, Any], xp: Backend, dtype: str) -> None:
        self._xp, self._dtype = xp, dtype
        self._source, self._tuned = inputs.chats.source, inputs.settings
        pin(Path(self._source.reference))
        self._holding: Holding | None = None
        self._uncounted_bytes = 0.0
        self.objective = self

    def load(self, layout: Layout, group: Group) -> None:
        for rank, lack in enumerate(group.gather_json(self._lack(layout.holdings[group.rank]))):
            if lack:
                raise NoRoom(f"On {group.name(rank)}: {lack}")
        self._replica = replica = Replica(layout, group)
        if replica.holding != self._holding:
            self._exchange_for(replica.holding)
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

    def _lack(self, holding: Holding) -> str | None:
        """Why this rank cannot get its new layers, found while it can still save the old ones."""
        if self._holding not in (None, holding):
            try:
                self._source.fetch_blocks([*holding.blocks, *[None] * holding.ends])
            except FileUnavailable as error:
                return str(error)
        return None

    def _exchange_for(self, holding: Holding) -> None:
        if self._holding is None:
            self._load(holding)
            self._uncounted_bytes = self._beyond_the_estimate() * (self._xp.device == "cpu")
        else:
            try:
                self._unload()  # There may be no room for the old layers beside the new.
                free_unused_models()
                self._load(holding)
            except BaseException:  # Such as a second loss. A model with no layers can still save.
                self._load(NOTHING)
                self._holding = NOTHING
                raise
        self._holding = holding

    def _load(self, holding: Holding) -> None:
        self._model = LanguageModel(
            self._source, self._tuned, self._xp, self._dtype, holding.blocks, ends=holding.ends
        )
        self.tensors = {name: Tensor(shape) for name, shape in self._model.tuning.shapes.items()}

    def _unload(self) -> None:
        del self._model

    def _beyond_the_estimate(self) -> float:
        """Such as a model that a reward function has loaded."""
        replica = self._replica
        process = replica.layout.nodes[replica.group.rank].process_bytes
        counted = process + replica.footprint.of(replica.holding).frozen
        return max(0.0, psutil.Process().memory_info().rss - counted)

    def _owners(self, layout: Layout) -> dict[str, int]:
        """The ends have none if every stage reads them."""
        ranks: dict[int | None, int] = {
            block: rank for rank, holding in enumerate(layout.holdings) for block in holding.blocks
        }
        if not self._model.predictor.stage.blocks_read_ends:
            ranks[None] = layout.rings[0][0]
        return {name: ranks[block] for name in self.tensors if (block := block_of(name)) in ranks}

    def _fetch(self, params: Mapping[str, Array]) -> Fetch:
        return lambda name: self._xp.to_host(params[name])
