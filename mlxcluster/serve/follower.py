"""Rank 0's reading of the adapters: once, and with `--follow` again at each new checkpoint."""

import itertools
import logging
import threading
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from mlxcluster.cluster import telemetry
from mlxcluster.errors import InputError, first_line, warn_once
from mlxcluster.lm import find_model
from mlxcluster.lm.lora_targets import Layers
from mlxcluster.serve.adapters import Pairs, Version, read_pairs
from mlxcluster.serve.http.server import Server
from mlxcluster.serve.model import Model
from mlxcluster.training.checkpoints import MANIFEST, find_checkpoint, saved_steps

log = logging.getLogger(__name__)

PERIOD_S = 0.5
# Replies that are under way keep their version. With so many, a new one waits for one to end.
MOST_RETIRED = 3


class Follower:
    """Gives the server each version of an adapter, the first ones at once."""

    def __init__(self, models: Mapping[str, Model], layers: Layers, server: Server) -> None:
        self._server, self._ids = server, itertools.count(1)
        self._runs = {name: _Run(model, layers) for name, model in models.items() if model.run}
        for name, model in models.items():
            if model.run and not self._take_up(name):
                raise InputError(f"{model.run} has no checkpoint that can be served.")
            if model.source.adapter and not model.run:
                pairs = read_pairs(model.source, layers)
                server.publish(name, Version(next(self._ids), model.checkpoint, pairs))
        self._closing = threading.Event()
        if self._runs:
            threading.Thread(target=self._follow, name="follower", daemon=True).start()

    def close(self) -> None:
        self._closing.set()

    def _follow(self) -> None:
        while not self._closing.wait(PERIOD_S):
            for name in self._runs:
                if self._server.dispatcher.retired_versions < MOST_RETIRED:
                    self._take_up(name)

    def _take_up(self, name: str) -> bool:
        if found := self._runs[name].read_newer():
            checkpoint, pairs = found
            self._server.publish(name, Version(next(self._ids), checkpoint.name, pairs))
            telemetry.event(f"{name} is now {checkpoint.name}")
        return bool(found)


class _Run:
    def __init__(self, model: Model, layers: Layers) -> None:
        assert model.run
        self._folder, self._source, self._layers = model.run, model.source, layers
        self._step = self._written_ns = -1
        self._unusable: dict[Path, object] = {}  # With the state of its files.

    def read_newer(self) -> tuple[Path, Pairs] | None:
        """The newest whole checkpoint, unless it is the last one read, or older."""
        for step, path in reversed(saved_steps(self._folder).items()):
            files = None
            try:
                written_ns = (path / MANIFEST).stat().st_mtime_ns
                # A run that went back to an earlier step writes that again.
                if step <= self._step and written_ns <= self._written_ns:
                    if step == self._step:
                        return None
                    continue
                files = [
                    (file, file.stat().st_size, file.stat().st_mtime_ns)
                    for file in sorted(path.rglob("*.*"))
                ]
                if self._unusable.get(path) != files:
                    pairs = self._read(path)
                    self._step, self._written_ns = step, written_ns
                    return path, pairs
            except FileNotFoundError:
                pass  # It is being copied here, or has just been pruned.
            except (InputError, OSError) as error:
                self._unusable[path] = files
                warn_once(log, f"Passing over {path.name}: {first_line(error)}")
        return None

    def _read(self, path: Path) -> Pairs:
        found = find_model(str(find_checkpoint(path).path))
        if not found.adapter or found.name != self._source.name:
            raise InputError(f"it is no adapter of {self._source.name}.")
        return read_pairs(replace(self._source, adapter=found.adapter), self._layers)
