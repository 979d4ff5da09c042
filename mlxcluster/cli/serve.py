"""`mlxcluster serve`: a model over the fleet, behind OpenAI's API and a chat page."""

from mlxcluster.cluster import telemetry
from mlxcluster.cluster.elastic.fleet import Fleet
from mlxcluster.cluster.placement import Placement
from mlxcluster.command import Command, Session
from mlxcluster.serve.cores import BRIEF_SPINNING
from mlxcluster.serve.model import describe
from mlxcluster.serve.settings import ServeSettings


def check(settings: ServeSettings) -> None:
    settings.check_exposure()
    describe(settings)


def run(settings: ServeSettings, session: Session) -> None:
    from mlxcluster.serve.node import ServingRank  # FastAPI is slow to import.

    group, rank_env = session.group, session.rank_env
    telemetry.update(status="loading")
    if rank_env.rank == 0 and not rank_env.is_newcomer:  # Before a download.
        settings.check_exposure()
    with ServingRank(settings, session.xp, rank_env, session.display) as node:
        placement = Placement(group.backend, session.xp.device)
        with Fleet(group, rank_env, settings, placement, is_anchor=bool(node.server)) as fleet:
            fleet.run_elastic(lambda _: node.serve(fleet))
        fleet.group.close()


COMMAND = Command(
    "Serve a model over the ranks, with OpenAI's API and a chat page.",
    ServeSettings,
    run,
    check,
    is_watched=True,
    local_variables=BRIEF_SPINNING,
)
