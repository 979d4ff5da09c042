"""Checking a stage against its library's plain forward pass, when it loads.

Nothing is assumed of an architecture. Each shortcut is tried on a few tokens, and kept only if it
gives what the library gives: cutting off the head, cutting between blocks, each way of caching, and
linear attention in chunks.
"""

import functools
import logging
from collections.abc import Callable

import numpy as np

from mlxcluster.arrays import Array, Backend, Host, indices
from mlxcluster.arrays.random import Stream
from mlxcluster.collectives import Group
from mlxcluster.errors import InputError
from mlxcluster.inference import states
from mlxcluster.inference.batch import Batch, Change, Piece
from mlxcluster.inference.decoder import Caching, Decoder
from mlxcluster.inference.runner import Runner
from mlxcluster.lm.delta_rule import DeltaRule
from mlxcluster.lm.stage import Past, Stage, unless_unsupported
from mlxcluster.lm.weights import not_causal

log = logging.getLogger(__name__)

# How far two ways to compute one result may differ, relative to its spread.
TOLERANCE = {"float32": 2e-3, "bfloat16": 0.2}
# For two passes of the same shapes, which round alike but for a mixture's batches of experts.
_CAUSAL_TOLERANCE = {"float32": 2e-4, "bfloat16": 1e-2}
_SHARED, _LENGTH = 5, 9
_CHUNK = 4  # Of linear attention, so that these few tokens fill several.
# Two sequences that begin alike.
_TOKENS = np.array([[21, 34, 27, 48, 55, 42, 29, 63, 36], [21, 34, 27, 48, 55, 70, 23, 51, 44]])
# Each piece as its sequence, its start and its end.
_BATCHES = [[(0, 0, 2)], [(0, 2, 5)], [(0, 5, 6), (1, 5, 7)], [(0, 6, 7), (1, 7, 8)]]


class Probe:
    def __init__(self, stage: Stage, *, ends: bool) -> None:
        self._stage, self._xp, self._tolerance = stage, stage.xp, TOLERANCE[stage.dtype]
        self._tokens = _in_vocabulary(stage, _TOKENS)
        self._tokens_bt = indices(stage.xp, self._tokens)
        self._x_btd: Host | None = None
        self._dtype = stage.dtype
        self._is_whole = ends and len(stage.blocks) == len(stage.model.layers)
        if not self._is_whole:
            stage.require_cuts()
        if not ends:
            noise_nd = random_hidden(stage, "probe", _TOKENS.max() + 1)
            self._x_btd = noise_nd.astype(np.float32)[_TOKENS]

    def settle(self) -> None:
        """Leave the stage with the cuts and the fastest caching that are right."""
        self._settle_cuts()
        first_td, second_td = self._expected_btd[:, :_SHARED]
        if not self._is_close(first_td, second_td):  # They differ only in their later tokens.
            raise not_causal(self._stage.source)
        self._settle_caching()
        if self._stage.has_linear_attention:
            self._settle_delta_rule()

    def _settle_caching(self) -> None:
        stage = self._stage
        for stage.caching in (Caching.PACKED, Caching.HYBRID, Caching.LIBRARY, Caching.STEPWISE):
            with unless_unsupported():
                if self._shares_a_prompt() and self.decodes(stage):
                    return
        stage.caching = Caching.NONE
        log.warning(
            f"{stage.source.name}'s cache does not work on {stage.xp.name}. It reads a sequence "
            "again for each new token, which is right but slow."
        )

    def _settle_delta_rule(self) -> None:
        stage = self._stage
        stage.delta_rule = DeltaRule(self._xp, _CHUNK)
        with unless_unsupported():
            if self._shares_a_prompt() and self.decodes(stage):
                stage.delta_rule = DeltaRule(self._xp)
                return
        stage.delta_rule = None
        log.warning(
            f"{stage.source.name}'s linear attention gives other results in chunks on "
            f"{stage.xp.name}. It uses the library's own, which is right but takes more memory."
        )

    def decodes(self, decoder: Decoder) -> bool:
        """A prefill in two parts, a fork, and then tokens at different positions in one batch."""
        runner, found = Runner(decoder), np.zeros_like(self._expected_btd)
        has_run = np.zeros(_TOKENS.shape, bool)
        for parts in _BATCHES:
            changes = [Change(1, 0, _SHARED)] if parts[0][1] == _SHARED else []
            pieces = [Piece(row, start, end - start, True) for row, start, end in parts]
            cells = tuple(np.array([(r, t) for r, a, b in parts for t in range(a, b)]).T)
            hidden = runner.run(
                Batch(self._tokens[cells], pieces, changes), self._x(decoder.xp, cells)
            )
            found[cells], has_run[cells] = _host(decoder.xp, hidden), True
        return self._is_close(found[has_run], self._expected_btd[has_run], self._x(None, has_run))

    def has_logits_of(self, decoder: Decoder) -> bool:
        xp, hidden_nd = self._xp, self._expected_btd[0]
        expected = _host(xp, self._stage.logits(xp.asarray(hidden_nd)))
        return self._is_close(decoder.logits(hidden_nd), expected)

    def _settle_cuts(self) -> None:
        stage, xp, tokens_bt = self._stage, self._xp, self._tokens_bt
        x_nd = self._x(xp, np.ones(_TOKENS.shape, bool))

        def by_unit() -> Array:
            hidden_nd = stage.embed(tokens_bt) if x_nd is None else x_nd
            for unit in (unit for unit in stage.units if unit.start in stage.blocks):
                hidden_nd = stage.plain(tokens_bt, hidden_nd, unit)
            return hidden_nd

        def at_once() -> Array:
            return stage.plain(tokens_bt, x_nd, stage.blocks)

        if not self._is_whole:
            if not self._agree(by_unit, at_once):
                stage.keep_whole(can_cut=True)
                stage.require_cuts()
        elif stage.can_cut:
            logits_nv = stage.plain(tokens_bt, None, None)
            if not self._agree(lambda: stage.logits(by_unit()), lambda: logits_nv):
                can_cut = self._agree(lambda: stage.logits(at_once()), lambda: logits_nv)
                stage.keep_whole(can_cut=can_cut)
        self._expected_btd = _host(xp, at_once()).reshape(*_TOKENS.shape, -1)
        _require_finite(stage, self._expected_btd)

    def _shares_a_prompt(self) -> bool:
        stage, is_prefix = self._stage, np.zeros(_TOKENS.shape, bool)
        is_prefix[0, :_SHARED] = True
        is_own = np.zeros(_TOKENS.shape, bool)
        is_own[0, _SHARED : _SHARED + 2] = is_own[1, _SHARED:] = True
        prefix = self._tokens[is_prefix].tolist()
        _, past = stage.forward([prefix], self._x(self._xp, is_prefix))
        rows = [tokens[own].tolist() for tokens, own in zip(self._tokens, is_own, strict=True)]
        hidden_nd, _ = stage.forward(rows, self._x(self._xp, is_own), past)
        found, expected = _host(self._xp, hidden_nd), self._expected_btd[is_own]
        is_close = self._is_close(found, expected, self._x(None, is_own))
        return is_close and not self._drops_a_state(past)

    def _drops_a_state(self, past: Past) -> bool:
        """Whether some of the state counts for one more token, but not for several.

        So it is with transformers' Mamba layers, and bfloat16's tolerance can hide the error. This
        needs no tolerance: an array is unread if changing it changes nothing at all.
        """
        xp, arrays = self._xp, states.arrays_in(past.state)

        @functools.cache
        def output(tokens: int, changed: tuple[int, ...] | None) -> Host:
            """With the arrays of that shape changed."""
            given = [x + 1 if tuple(x.shape) == changed else x for x in arrays]
            start = past._replace(state=states.with_arrays(past.state, given))
            cells = np.zeros(tokens, int), _SHARED + np.arange(tokens)
            rows = [self._tokens[cells].tolist()]
            return _host(xp, self._stage.forward(rows, self._x(xp, cells), start)[0])

        def is_read(shape: tuple[int, ...], tokens: int) -> bool:
            return not np.array_equal(output(tokens, shape), output(tokens, None))

        shapes = {tuple(x.shape) for x in arrays if "float" in xp.dtype(x)}
        return any(not is_read(shape, 2) and is_read(shape, 1) for shape in shapes)

    def _agree(self, ours: Callable[[], Array], theirs: Callable[[], Array]) -> bool:
        with unless_unsupported():
            return self._is_close(_host(self._xp, ours()), _host(self._xp, theirs()))
        return False

    def _x(self, xp: Backend | None, cells: tuple[Host, ...] | Host) -> Array | None:
        if self._x_btd is None or xp is None:
            return None if self._x_btd is None else self._x_btd[cells]
        return xp.astype(xp.asarray(self._x_btd[cells]), self._dtype)

    def _is_close(self, found: Host, expected: Host, given: Host | None = None) -> bool:
        """In float32, what the blocks added is compared, since the input would hide an error in it.

        In bfloat16 the sum is rounded too coarsely for that.
        """
        given = np.zeros(1) if given is None or self._dtype != "float32" else given
        return gap(found - given, expected - given) <= self._tolerance


def require_causal(stage: Stage, block: Callable[[Host], Array], tokens: int) -> None:
    """For one block of a sequence of so many tokens, whose later half is changed."""
    x_nd = random_hidden(stage, "causal", tokens)
    is_later = np.arange(tokens) >= tokens // 2
    changed_nd = np.where(is_later[:, None], -x_nd, x_nd)
    first_nd, second_nd = (_host(stage.xp, block(x))[~is_later] for x in (x_nd, changed_nd))
    _require_finite(stage, first_nd)
    if gap(first_nd, second_nd) > _CAUSAL_TOLERANCE[stage.dtype]:
        raise not_causal(stage.source)


def _require_finite(stage: Stage, x: Host) -> None:
    if not np.isfinite(x).all():
        raise InputError(
            f"{stage.source.name} gives numbers that are not finite on {stage.xp.name}. Check its "
            "files, or try --dtype fp32 or the other --backend."
        )


def random_hidden(stage: Stage, key: str, tokens: int) -> Host:
    """Hidden states from -1 to 1, which are the same on every rank."""
    return 2 * Stream(key).uniform(tokens, int(np.prod(stage.hidden_shape))) - 1


def long_probe(stage: Stage, tokens: int) -> list[int]:
    """A window or a change of RoPE shows only on long inputs."""
    return _in_vocabulary(stage, 20 + np.arange(max(tokens, _LENGTH)) * 7 % 61).tolist()


def _in_vocabulary(stage: Stage, tokens: Host) -> Host:
    """A model of DNA or of chess moves may have only a few dozen tokens."""
    return tokens % (stage.source.vocabulary_size or tokens.max() + 1)


def compare_logits(stage: Stage, group: Group, logits_nv: Array) -> None:
    xp, source, mine = stage.xp, stage.source, _host(stage.xp, logits_nv)
    gaps = group.gather_json((gap(mine, group.broadcast(mine)), xp.name))
    for rank, (found, backend) in enumerate(gaps):
        if not found <= TOLERANCE[stage.dtype]:
            advice = " Pass --backend torch, since transformers defines the model."
            raise InputError(
                f"{source.name} gives other logits on {group.name(rank)} with {backend} than on "
                f"{group.name(0)} with {gaps[0][1]}: they differ by {found:.1%} of their spread."
                + (advice if backend != gaps[0][1] else " Check that their libraries are alike.")
            )


def gap(found_nd: Host, expected_nd: Host) -> float:
    """The mean over rows of the difference, as a part of the row's spread."""
    spread_n = np.maximum(expected_nd.std(-1), 1e-12)
    return float(((found_nd - expected_nd).std(-1) / spread_n).mean())


def _host(xp: Backend, x: Array) -> Host:
    return xp.to_host(xp.astype(x, "float32"))
