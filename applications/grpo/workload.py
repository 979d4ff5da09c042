"""GRPO on one rank: sample groups, reward them, and learn from them.

Every rank samples with the weights that it trains, so there is no rollout server, and no
weights travel. Where the model is split, the first rank of each pipeline does what is written
here, and the others relay for it.
"""

import logging
import re
import time
from collections.abc import Sequence

from applications.grpo.coverage import Coverage
from applications.grpo.grader import RewardGrader
from applications.grpo.objective import GrpoObjective
from applications.grpo.settings import GrpoSettings
from applications.inputs import Inputs
from applications.text_workload import TextWorkload
from evaluation.episodes import COUNTS
from evaluation.intervals import mean
from evaluation.rewards import Reward, judge_of
from mlxcluster.algorithms import Algorithm
from mlxcluster.algorithms.layout import RingLayout
from mlxcluster.algorithms.objective import Sums
from mlxcluster.arrays import Backend, Params
from mlxcluster.collectives import Group
from mlxcluster.lm import Sampling
from mlxcluster.lm.holding import Holding
from mlxcluster.optim import State
from mlxcluster.rl.coordinator import RolloutCoordinator
from mlxcluster.rl.episodes import EpisodePlayer
from mlxcluster.rl.rollouts import VALIDATION, RolloutOptions, RolloutRequest, Rollouts
from mlxcluster.rl.worker import RolloutWorker
from mlxcluster.settings import options
from mlxcluster.training import sampler
from mlxcluster.training.application import Record, Records
from mlxcluster.training.prompts import Prompt
from mlxcluster.training.sampler import Draw

log = logging.getLogger(__name__)

WARN_AFTER_TIED_STEPS = 3
# Ranks that were started by hand could differ in these, and would compute other assignments.
SHARED = ["seed", "prompts_per_step", "group_size", "max_tokens", "mask_truncated", "kl_beta"]
SHARED += ["balance", "rollout_lag", "resample_tied", "updates_per_batch", "scale_rewards"]
SHARED += ["max_tool_calling_iterations"]
# A reward's metric with one of these names is logged as logged_NAME.
OUR_METRICS = re.compile(
    "step|step_seconds|loss|lr|grad_norm|kl|clipped|capped|skipped|drift|world_size|bytes_sent|"
    "staleness|dropped|worker|lag|resampled|tied_groups|truncated|completion_tokens|"
    "turns|tool_calls|tool_failures|reward|reward_.*|val_.*"
)


class GrpoWorkload(TextWorkload):
    def __init__(
        self,
        inputs: Inputs[GrpoSettings, Prompt],
        max_tokens: int,
        rewards: Sequence[Reward],
        player: EpisodePlayer | None,
        xp: Backend,
        dtype: str,
    ) -> None:
        super().__init__(inputs, xp, dtype, judge_of(rewards))
        self._inputs, self._rewards, self._player = inputs, rewards, player
        self._settings = settings = inputs.settings
        self._sampling = Sampling(
            max_tokens,
            inputs.chats.tokenizer.end_tokens,
            settings.temperature,
            settings.top_p,
            settings.top_k,
            scored=settings.rollout_lag > 0,
            min_p=settings.min_p,
            repetition_penalty=settings.repetition_penalty,
        )
        self._tied_steps = 0
        self._coverage = Coverage(settings, len(inputs.train))

    def load(self, layout: RingLayout, group: Group) -> None:
        """A new group of ranks starts with no throughput estimates and nothing sampled ahead."""
        shared = {options(GrpoSettings)[x].flag: getattr(self._settings, x) for x in SHARED}
        group.agree(shared | (self._player.environments.summary if self._player else {}))
        super().load(layout, group)
        model, settings, budget, replica = self._model, self._settings, self._budget, self._replica
        if self._scorer:
            self._scorer.join(replica.ring, "judge")
        max_tokens = self._sampling.max_tokens
        self._objective = GrpoObjective(model, settings, max_tokens, self._reference, budget)
        grader = RewardGrader(
            self._rewards, self._inputs.chats.tokenizer, settings, len(self._inputs.train)
        )
        worker = RolloutWorker(
            model, self._sampling, grader, budget, _options(settings), self._player
        )
        is_joint = replica.ring.is_first and not settings.is_asynchronous
        ranks = sorted(ring[0] for ring in layout.rings)
        firsts = (replica.firsts, ranks) if is_joint else (Group(), [0])
        self._coordinator = RolloutCoordinator(worker, *firsts)

    def _load(self, holding: Holding) -> None:
        super()._load(holding)
        self._reference = self._model.own(self.initial_params) if self._settings.kl_beta else None
        for reward in self._rewards:
            reward.start(self._scorer)
            reward.place(self._xp, self._dtype)

    def _unload(self) -> None:
        super()._unload()
        for user in ("_objective", "_coordinator", "_reference"):
            vars(self).pop(user, None)
        for reward in self._rewards:
            reward.start(None)

    def collect(
        self, weights: Params, step: int, draws: Sequence[Draw], group: Group | None = None
    ) -> tuple[list[Rollouts], Records]:
        def requests_of(wanted: int) -> list[RolloutRequest]:
            settings, train, found = self._settings, self._inputs.train, draws
            if wanted > step:
                start = draws[0].position + (wanted - step) * len(draws)
                left = (settings.epochs or 1) * len(train) - start
                if wanted > settings.steps if settings.steps else left <= 0:
                    return []
                found = sampler.draws(settings.seed, len(train), start, len(draws))
            return [RolloutRequest(wanted, at, train[i], settings.group_size) for at, i in found]

        batch: list[Rollouts] = []

        def roll_out() -> Records:
            mine, scored = self._coordinator.step(weights, step, requests_of)
            batch.extend(mine)
            return [each.lines for each in scored]

        return batch, self._lead(weights, roll_out)

    def gradient_sums(self, params: Params, batch: list[Rollouts]) -> Sums:
        began = time.perf_counter()
        sums = self._objective.gradient_sums(params, batch)
        self._coordinator.record_learning(batch, time.perf_counter() - began)
        return sums

    def tokens(self, batch: list[Rollouts], records: Records) -> int:
        """The tokens that this rank sampled."""
        return sum(line["tokens"] for group in records for line in group)

    def validate(self, algorithm: Algorithm, state: State, examples: int) -> tuple[Record, Records]:
        group, weights = algorithm.group, algorithm.weights(state)
        if algorithm.setup.joint:
            records = self.score(weights, range(examples))
        else:
            records = sampler.in_turn(group, examples, lambda mine: self.score(weights, mine))
        self._coverage.note(records)
        return {f"val_{name}": value for name, value in _means(records).items()}, records

    def score(self, params: Params, examples: Sequence[int]) -> Records:
        requests = [RolloutRequest(VALIDATION, i, self._inputs.held_out[i], 1) for i in examples]

        def roll_out() -> Records:
            return [x.lines for x in self._coordinator.roll_out(params, requests, VALIDATION)]

        return self._lead(params, roll_out) if requests else []

    def measure(self, records: Records) -> Record:
        metrics, lines = _means(records), [line for group in records for line in group]
        metrics["tied_groups"] = mean(not any(x["advantage"] for x in group) for group in records)
        for name in ("lag", "resampled"):
            if name in lines[0]:
                metrics[name] = mean(line[name] for line in lines)
        self._coverage.check(records)
        self._warn_if_stuck(metrics)
        return metrics

    def _warn_if_stuck(self, metrics: Record) -> None:
        self._tied_steps = self._tied_steps + 1 if metrics["tied_groups"] == 1 else 0
        if self._tied_steps == WARN_AFTER_TIED_STEPS:
            advice = "Try a larger --group-size, a higher --temperature or a finer reward."
            if metrics["truncated"] == 1:
                advice = "Every completion is cut off: raise --max-tokens."
            log.warning(
                f"For {WARN_AFTER_TIED_STEPS} steps, all rewards within each group were equal, "
                f"so nothing is being learned. {advice}"
            )


def _means(records: Records) -> Record:
    lines = [line for group in records for line in group]
    metrics = {
        "reward": mean(line["reward"] for line in lines),
        "completion_tokens": mean(line["tokens"] for line in lines),
        "truncated": mean(line["truncated"] for line in lines),
    }
    for name in lines[0]["rewards"]:
        metrics[f"reward_{name}"] = mean(line["rewards"][name] for line in lines)
    if "messages" in lines[0]:
        metrics |= {name: mean(line[name] for line in lines) for name in COUNTS}
    logged = [line["metrics"] for line in lines if "metrics" in line]
    for name in sorted(set().union(*logged)):
        key = f"logged_{name}" if OUR_METRICS.fullmatch(name) else name
        metrics[key] = mean(each.get(name) for each in logged)
    return metrics


def _options(settings: GrpoSettings) -> RolloutOptions:
    return RolloutOptions(
        seed=settings.seed,
        lag=settings.rollout_lag,
        resample_tied=settings.resample_tied,
        scale_rewards=settings.scale_rewards,
        mask_truncated=settings.mask_truncated,
        balance=settings.balance,
        learns_from_ties=settings.kl_beta > 0,
    )
