"""Scoring text with a model that does not fit in memory, by loading one block after another.

Of the embedding, only the rows of the text's tokens are loaded. The output layer is applied a
chunk of the vocabulary at a time.
"""

import re
from collections.abc import Callable, Sequence

import numpy as np
from scipy.special import logsumexp

from mlxcluster.arrays import Array, Backend, Host, indices
from mlxcluster.arrays.streamed import row_chunks
from mlxcluster.errors import InputError
from mlxcluster.lm.adapters import load_adapter
from mlxcluster.lm.backend import loading
from mlxcluster.lm.stage import Stage, unless_unsupported
from mlxcluster.lm.weight_mapping import block_of
from mlxcluster.lm.weights import ModelBackend

# A prompt and its answer.
Pair = tuple[Sequence[int], Sequence[int]]
# Is told how many blocks are done, and how many there are.
Count = Callable[[int, int], None]

_OF_POSITIONS = re.compile("wpe|position")


def answer_losses(
    model: ModelBackend, xp: Backend, pairs: Sequence[Pair], count: Count = lambda *_: None
) -> list[Host]:
    """Of each answer token, in float32: with the model's adapter, if it has one, and without.

    `model` is newly built and not frozen.
    """
    source = model.files.source
    stage, gates = Stage(model, source, xp, "float32"), list[Array | None]([None])
    if source.adapter:
        adapter = load_adapter(source.adapter, source, model.lora.layers)
        for path, (down, up) in adapter.pairs.items():
            model.lora.set(path, xp.asarray(down), xp.asarray(up * adapter.scale))
        gates.append(xp.zeros((1, 1)))
    losses = np.array(np.nan)
    if stage.can_cut:  # A model that needs more than the hidden state at a cut raises or gives NaN.
        with unless_unsupported(), xp.inference():
            losses = _Blockwise(stage, pairs, gates).losses(count)
    if not np.isfinite(losses).all():
        with loading(source, xp), xp.inference():
            losses = _at_once(stage, pairs, gates)
    if not np.isfinite(losses).all():
        raise InputError(
            f"{source.name} gives numbers that are not finite on {xp.name}. Check its files, or "
            "try --dtype fp32 or the other --backend."
        )
    return np.split(losses, len(gates))


class _Blockwise:
    def __init__(self, stage: Stage, pairs: Sequence[Pair], gates: Sequence[Array | None]) -> None:
        self._stage, self._model, self._xp = stage, stage.model, stage.xp
        self._rows = [(gate, pair) for gate in gates for pair in pairs]
        size = stage.source.vocabulary_size or 0
        # The weights with a row for each token. Some leave out the last few.
        self._tables = {
            name: self._model.files.tensors[name]
            for name, shape in self._model.shapes.items()
            if block_of(name) is None and not _OF_POSITIONS.search(name)
            if shape and abs(shape[0] - size) < size / 100
        }

    def losses(self, count: Count) -> Host:
        stage, model, xp = self._stage, self._model, self._xp
        model.load_weights(x for x in self._names([None]) if x not in self._tables)
        tokens = [np.array([[*prompt, *answer[:-1]]]) for _, (prompt, answer) in self._rows]
        renumbered = self._load_rows_of(tokens)
        hidden = [xp.to_host(stage.embed(indices(xp, row))) for row in renumbered]
        if stage.blocks_read_ends:
            tokens = renumbered
        else:
            model.unset_weights(self._tables)
        for unit in stage.units:
            count(unit.start, len(stage.blocks))
            model.load_weights(self._names(unit))
            for i, (gate, _) in enumerate(self._rows):
                stage.gate_lora(gate)
                output = stage.plain(indices(xp, tokens[i]), xp.asarray(hidden[i]), unit)
                hidden[i] = xp.to_host(output)
            model.unset_weights(self._names(unit))
        answers = [answer for _, (_, answer) in self._rows]
        predicting = [x[-len(answer) :] for x, answer in zip(hidden, answers, strict=True)]
        return self._head(xp.asarray(np.concatenate(predicting)), np.concatenate(answers))

    def _names(self, blocks: Sequence[int | None]) -> list[str]:
        return [name for name in self._model.shapes if block_of(name) in blocks]

    def _load_rows_of(self, tokens: list[Host]) -> list[Host]:
        """Gives the tokens as the numbers of their rows among those that are loaded."""
        used = np.unique(np.concatenate(tokens, 1))
        for name, table in self._tables.items():
            read, found = table.row_reader(), []
            for rows in row_chunks(table.shape):
                if len(own := used[(used >= rows.start) & (used < rows.stop)]):
                    found.append(read(rows)[own - rows.start].astype(np.float32))
            self._model.set_weights({name: self._xp.asarray(np.concatenate(found))})
        return [used.searchsorted(row) if self._tables else row for row in tokens]

    def _head(self, hidden_nd: Array, targets: Host) -> Host:
        readers = {n: x.row_reader() for n, x in self._tables.items() if "per_layer" not in n}
        size = max((self._tables[name].shape[0] for name in readers), default=0)
        chunks = row_chunks((size, hidden_nd.shape[1])) or [slice(0, None)]
        totals, chosen = [], np.full(len(targets), np.nan)
        for rows in chunks:
            weights = {name: np.array(read(rows), np.float32) for name, read in readers.items()}
            self._model.set_weights({name: self._xp.asarray(x) for name, x in weights.items()})
            logits_nv = self._xp.to_host(self._stage.logits(hidden_nd))
            totals.append(logsumexp(logits_nv, 1))
            here = (targets >= rows.start) & (targets < rows.start + logits_nv.shape[1])
            chosen[here] = logits_nv[here, targets[here] - rows.start]
        return logsumexp(totals, 0) - chosen


def _at_once(stage: Stage, pairs: Sequence[Pair], gates: Sequence[Array | None]) -> Host:
    stage.model.load_weights(stage.model.shapes)
    losses = []
    for gate in gates:
        stage.gate_lora(gate)
        for prompt, answer in pairs:
            tokens_1t = indices(stage.xp, np.array([[*prompt, *answer[:-1]]]))
            logits_nv = stage.xp.to_host(stage.plain(tokens_1t, None, None)[-len(answer) :])
            losses.append(logsumexp(logits_nv, 1) - logits_nv[range(len(answer)), answer])
    return np.concatenate(losses)
