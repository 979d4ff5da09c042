from applications.grpo.memory import Memory
from applications.grpo.objective import GrpoObjective
from applications.grpo.plan import plan
from applications.grpo.settings import GrpoSettings
from mlxcluster.lm.footprint import Footprint


def objective_of(model, initial, folder, max_tokens, **given):
    settings = GrpoSettings(**given)
    footprint = Footprint(model.predictor.stage, initial)
    memory = Memory(model, footprint, settings.micro_batch)
    return GrpoObjective(model, settings, max_tokens, initial if settings.kl_beta else None, memory)


def plan_of(folder, **given):
    small = {"max_tokens": 8, "target_tokens": 3, "max_prompt_tokens": 96}
    return plan(GrpoSettings(model=str(folder), **small | given))


def workload_of(folder, xp, **given):
    workload = plan_of(folder, **given).build(xp, "float32")
    return workload, workload.initial_params
