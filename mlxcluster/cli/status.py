"""`mlxcluster status`: the clusters nearby."""

import contextlib
import json
import time
from dataclasses import asdict, dataclass

from mlxcluster.cluster.discovery.mdns import COLUMNS, NO_MULTICAST, Browser
from mlxcluster.command import Command, Session
from mlxcluster.settings import Settings, setting


@dataclass(frozen=True, kw_only=True)
class StatusSettings(Settings):
    """Listing."""

    json: bool = setting(False, "A JSON list, for programs.")
    seconds: float = setting(2.0, "How long to listen.", above=0, at_most=600)


def run(settings: StatusSettings, session: Session) -> None:
    with contextlib.closing(Browser()) as browser:
        time.sleep(settings.seconds)
        clusters = browser.clusters()
    if settings.json:
        print(json.dumps([asdict(cluster) for cluster in clusters], indent=2))
    elif clusters:
        rows = [[*c.cells(), " ".join(f"{a}:{c.port}" for a in c.addresses)] for c in clusters]
        session.display.table([*COLUMNS, "Address"], rows)
    else:
        session.display.summary({"Nearby": f"No cluster. {NO_MULTICAST}"})


COMMAND = Command("List the clusters on the local network.", StatusSettings, run)
