"""Pretraining: the mean cross-entropy of every next token in running text."""

from collections.abc import Sequence

from applications.common import LanguageWorkload
from mlxcluster.arrays import Host
from mlxcluster.data.corpus import Corpus
from mlxcluster.models.decoder import TokenBatch
from mlxcluster.models.language import Language
from mlxcluster.training.sampler import Draw


class PretrainWorkload(LanguageWorkload):
    def __init__(
        self, language: Language, train: Corpus, held_out: Corpus, held_out_rows: Sequence[int]
    ) -> None:
        super().__init__(language)
        self._train = train
        self._held_out = held_out
        self._held_out_rows = held_out_rows

    def batch(self, step: int, draws: Sequence[Draw]) -> TokenBatch:
        return _shifted(self._train.windows([draw.example for draw in draws]))

    def tokens(self, batch: TokenBatch) -> int:
        return batch.tokens_bt.size

    def held_out(self, examples: Sequence[int]) -> TokenBatch:
        return _shifted(self._held_out.windows([self._held_out_rows[i] for i in examples]))


def _shifted(windows: Host) -> TokenBatch:
    return TokenBatch(windows[:, :-1], windows[:, 1:])
