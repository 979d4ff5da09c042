"""One rank's part in serving, from group to group."""

import contextlib
import gc
import logging
import socket
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import psutil

from mlxcluster import units
from mlxcluster.arrays import DTYPES, Backend
from mlxcluster.arrays.capacity import free_bytes
from mlxcluster.cluster import telemetry
from mlxcluster.cluster.elastic.fleet import Fleet
from mlxcluster.cluster.launch.rank_env import RankEnv
from mlxcluster.collectives import Group
from mlxcluster.errors import ClusterError, InputError, Leaving, Mismatch, PeerLost, first_line
from mlxcluster.inference.engine import Engine
from mlxcluster.inference.grammar import Grammars
from mlxcluster.inference.requests import Request, Token
from mlxcluster.inference.ring import Ring
from mlxcluster.inference.runner import Runner
from mlxcluster.inference.scheduler import Limits
from mlxcluster.lm import Predictor, Tokenizer
from mlxcluster.lm.holding import Holding
from mlxcluster.lm.sizes import measure
from mlxcluster.serve.adapters import AdapterStack
from mlxcluster.serve.channel import POLL_S, AsyncChannel
from mlxcluster.serve.control_loop import ControlLoop
from mlxcluster.serve.cores import Cores
from mlxcluster.serve.figures import Figures
from mlxcluster.serve.follower import Follower
from mlxcluster.serve.http.server import Server
from mlxcluster.serve.model import describe
from mlxcluster.serve.pipeline import ServingPipeline
from mlxcluster.serve.plan import Offer, Plan, roomiest_plan
from mlxcluster.serve.replica import EngineLoop, Order
from mlxcluster.serve.settings import ServeSettings
from mlxcluster.tui.progress import Progress

log = logging.getLogger(__name__)

REWRITTEN_TOKENS = 32  # More than any template writes to open a reply, even in bytes.


class ServingRank:
    def __init__(
        self, settings: ServeSettings, xp: Backend, rank_env: RankEnv, display: Progress
    ) -> None:
        self._settings, self._xp, self._display = settings, xp, display
        is_first = rank_env.rank == 0 and not rank_env.is_newcomer
        has_peers = rank_env.size > 1 or rank_env.is_nearby
        self._served = served = describe(settings, has_peers=has_peers, is_first=is_first)
        self._base = replace(served.source, adapter=None)  # Adapters come from the first rank.
        self._cores = Cores(rank_env.spec.local_size if rank_env.spec else 1)
        self._facts: dict[str, Any] = {
            "--parallel": settings.parallel,
            "--cache-tokens": served.cache_tokens,
        }
        if has_peers:  # Before it joins, so that nobody waits for the hash.
            self._facts["the model"] = (
                self._base if settings.follow else served.source
            ).fingerprint
        self._dtype: str = settings.dtype
        # Two machines may have one name, but hardly booted in the same second too.
        machine = f"{socket.gethostname()} {psutil.boot_time():.0f}"
        allowed = _allowed_bytes(settings.memory_bytes(), rank_env)
        self._offer = Offer("", xp.name, xp.device, machine, free_bytes(xp), allowed)
        self._held: tuple[Holding, AdapterStack] | None = None
        self._has_served = False
        self._follower: Follower | None = None
        self.server = Server(settings, served) if is_first else None
        self._grammars = Grammars(lambda: Tokenizer(served.source).for_grammars())
        if self.server:
            self._grammars = self.server.grammars

    def __enter__(self) -> "ServingRank":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._follower:
            self._follower.close()
        if self.server:
            why = f": {first_line(error)}" if isinstance(error, Exception) else ""
            self.server.close(f"The server is stopping{why}.")

    def serve(self, fleet: Fleet) -> None:
        """With the fleet's present group. This is the work for `fleet.run_elastic`."""
        group, plan, lost = fleet.group, self._agree(fleet), None
        try:
            self._work(fleet, plan)
        except PeerLost as error:
            lost = error
            raise
        except Exception as error:
            if self.server or not self._has_served:
                raise
            raise Leaving(f"{group.name(group.rank)} gave up: {first_line(error)}.") from error
        finally:
            if self.server and (lost or fleet.has_newcomers):
                self.server.detach(lost)
        group.barrier()
        if not fleet.is_stopping:
            fleet.admit_newcomers()

    def _agree(self, fleet: Fleet) -> Plan:
        group, settings, served = fleet.group, self._settings, self._served
        mine = [self._offer, self._dtype, self._xp.fast_bfloat16(), fleet.is_unproven]
        offers, dtypes, fast, fresh = zip(*group.gather_json(mine), strict=True)
        # Once settled, it stays when the fleet changes.
        best = "bf16" if all(fast) else "fp32"
        self._dtype = next((dtype for dtype in dtypes if dtype != "auto"), best)
        if self._dtype == "bf16" and not all(fast):
            slow = group.name(fast.index(False))
            log.warning(f"bf16 may be much slower than --dtype fp32 on {slow}.")
        named = [Offer(group.name(rank), *offer[1:]) for rank, offer in enumerate(offers)]
        sizes = measure(served.source, DTYPES[self._dtype])
        try:
            group.agree(self._facts)
            return roomiest_plan(
                named, sizes, settings.parallel, served.cache_tokens, settings.max_batch
            )
        except (InputError, Mismatch) as error:
            if any(fresh) and not fleet.is_unproven:
                group.barrier()  # Only those that have just come give up, and this raises then.
            if self._has_served:
                raise ClusterError(f"A node was lost, and the rest cannot go on. {error}") from None
            raise

    def _work(self, fleet: Fleet, plan: Plan) -> None:
        group = fleet.group
        is_split = len(plan.ring_of(group.rank)) > 1
        layers = plan.shares[group.rank].layers if is_split else None
        telemetry.update(status="loading", layers=layers)
        runner = None
        if stack := self._load(plan.shares[group.rank]):
            runner = Runner(stack.predictor.decoder(), plan.cache_tokens)
            self._cores.divide(plan, group.rank, stack.predictor.use_threads)
            if self.server and not self._follower:
                layers_of_lora = stack.predictor.stage.model.lora.layers
                self._follower = Follower(self._served.models, layers_of_lora, self.server)
        group.barrier()
        fleet.admit_newcomers()  # Nobody is invited yet. This node has settled in.
        self._has_served = True
        self._show(plan, group)
        ring = Ring(group, plan.ring_of(group.rank))
        pipeline = ServingPipeline(runner, ring, self._cores, stack) if runner and stack else None
        figures = Figures(pipeline, self.server.dispatcher if self.server else None)
        with contextlib.closing(ControlLoop(fleet, figures.show)) as control_loop:
            if pipeline and ring.is_first:
                self._run_engine(self._engine(pipeline, plan), group, plan, control_loop)
                pipeline.dismiss()
            elif pipeline:
                pipeline.relay(control_loop.has_ended, POLL_S)
            control_loop.wait()

    def _engine(self, pipeline: ServingPipeline, plan: Plan) -> EngineLoop:
        limits = Limits(
            self._settings.max_batch,
            plan.cache_tokens,
            pipeline.stages,
            pipeline.forks_anywhere,
            rewritten_tokens=REWRITTEN_TOKENS,
        )
        return EngineLoop(Engine(pipeline, limits, self._grammars), pipeline.hold)

    def _run_engine(
        self, engine: EngineLoop, group: Group, plan: Plan, control_loop: ControlLoop
    ) -> None:
        if server := self.server:

            def hear(note: Any) -> None:
                server.hear([Token(*token) for token in note])

            async_channels = [
                AsyncChannel(group, ranks[0], hear, engine.tell) for ranks in plan.replicas[1:]
            ]
            server.attach(plan, self._dtype, [engine.tell, *(c.send for c in async_channels)])
        else:
            async_channels = [
                AsyncChannel(group, 0, lambda note: engine.tell(self._order(note)), engine.tell)
            ]
        try:
            engine.run(server.hear if server else async_channels[0].send, control_loop.has_ended)
        finally:
            for async_channel in async_channels:
                async_channel.close()

    def _order(self, note: Any) -> Order:
        """On the channel's thread, so that the engine does not wait for a grammar to compile."""
        if isinstance(note, int | dict):
            return note
        request = Request(*note)
        if request.grammar:
            self._grammars.check(request.grammar)
        return request

    def _load(self, share: Holding) -> AdapterStack | None:
        if self._held and self._held[0] == share:
            return self._held[1]
        if self._held:
            self._held = None
            gc.collect()  # There may be no room for the old layers beside the new.
        if share.is_empty:
            return None
        dtype = DTYPES[self._dtype]
        predictor = Predictor(self._base, self._xp, dtype, share.blocks, ends=share.ends)
        self._held = share, AdapterStack(predictor)
        return self._held[1]

    def _show(self, plan: Plan, group: Group) -> None:
        served, parallel = self._served.within(plan.cache_tokens), self._settings.parallel
        ranks = [
            f"{offer.name}, {offer.backend} on {offer.device}: {plan.shares[rank]} "
            f"({units.size(plan.weight_bytes(rank))})"
            for rank, offer in enumerate(plan.offers)
        ]
        model = f"{served.names[0]}, in {self._dtype}, with a context of {served.context} tokens"
        summary = {"Model": model, f"Ranks ({parallel})" if ranks[1:] else "Rank": "\n".join(ranks)}
        if self._settings.adapter and self.server:
            summary["Models"] = ", ".join(served.names)
        telemetry.update(status="serving")
        telemetry.log(ranks[group.rank])
        if self.server:
            summary |= {"Chat": self.server.url, "API": f"{self.server.url}/v1"}
            if keys := self._settings.keys:
                summary["API"] += f", with {units.count(len(keys), 'key')}"
            telemetry.event(f"Serving at {self.server.url}: {served.names[0]}")
        self._display.summary(summary)


def _allowed_bytes(memory: Sequence[float], rank_env: RankEnv) -> float | None:
    if len(memory) == 1:
        return memory[0]
    if not memory or rank_env.is_newcomer:
        return None
    if len(memory) != rank_env.size:
        raise InputError(
            f"--memory is given {len(memory)} times. Give it once, or once for each rank, of "
            f"which there are {rank_env.size}."
        )
    return memory[rank_env.rank]
