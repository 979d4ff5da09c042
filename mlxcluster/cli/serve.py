"""`mlxcluster serve`: a model over the fleet, behind OpenAI's API and a chat page."""

from mlxcluster.cluster import live
from mlxcluster.cluster.placement import Slot
from mlxcluster.cluster.survival.fleet import Fleet
from mlxcluster.command import Command, Session
from mlxcluster.serve.cores import BRIEF_SPINNING
from mlxcluster.serve.model import describe
from mlxcluster.serve.settings import ServeSettings


def check(settings: ServeSettings) -> None:
    settings.check_exposure()
    describe(settings)


def run(settings: ServeSettings, session: Session) -> None:
    from mlxcluster.serve.node import Node  # FastAPI is slow to import.

    group, seat = session.group, session.seat
    live.update(status="loading")
    if seat.rank == 0 and not seat.is_newcomer:  # Before a download.
        settings.check_exposure()
    with Node(settings, session.xp, seat, session.display) as node:
        slot = Slot(group.backend, session.xp.device)
        with Fleet(group, seat, settings, slot, is_anchor=bool(node.server)) as fleet:
            fleet.outlast(lambda _: node.serve(fleet))
        fleet.group.close()


COMMAND = Command(
    "Serve a model over the ranks, with OpenAI's API and a chat page.",
    ServeSettings,
    run,
    check,
    is_watched=True,
    local_variables=BRIEF_SPINNING,
)
