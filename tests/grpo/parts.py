import math

from applications.grpo.objective import GrpoObjective
from applications.grpo.plan import plan
from applications.grpo.settings import GrpoSettings
from mlxcluster.algorithms.nodes import measure, node_probe
from mlxcluster.collectives import Group
from mlxcluster.lm.budget import Budget, Room, Schedule
from mlxcluster.lm.footprint import Demand, Footprint


def objective_of(model, initial, folder, max_tokens, room=math.inf, **given):
    settings, stage = GrpoSettings(**given), model.predictor.stage
    sizes = {"prompts": 1, "rows": 8, "prompt_tokens": 1, "row_tokens": max_tokens}
    demand = Demand(source=stage.source, tuning=settings, micro_batch=settings.micro_batch, **sizes)
    footprint = Footprint(demand, stage.dtype)
    whole = footprint.of(footprint.whole, stage.caching, on_gpu=not model.xp.as_cpu)
    budget = Budget(demand, [Room(whole, room)], Schedule())
    return GrpoObjective(model, settings, max_tokens, initial if settings.kl_beta else None, budget)


def plan_of(folder, **given):
    small = {"max_tokens": 8, "target_tokens": 3, "max_prompt_tokens": 96}
    return plan(GrpoSettings(model=str(folder), **small | given))


def loaded(plan, xp, group=None):
    """The plan's workload, as a run would load it on that group."""
    group, workload = group or Group(), plan.build(xp, "float32")
    probe = node_probe(group, xp, measure(xp, plan.settings.allowed_bytes()))
    workload.load(plan.layout("float32", probe, lambda: workload), group)
    return workload


def workload_of(folder, xp, **given):
    workload = loaded(plan_of(folder, **given), xp)
    return workload, dict(workload.initial_params)
