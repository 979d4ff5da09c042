"""The current view and its key, which a rank publishes to its launcher after each view change.

From it the launcher knows that the job is elastic, can announce this rank's exit to the others, and
under `-n` can tell a late node how to reach the job.
"""

import contextlib
import itertools
from dataclasses import asdict, dataclass, replace
from typing import Any

from mlxcluster.cluster.elastic.membership import announce_exit
from mlxcluster.cluster.elastic.quorum import View
from mlxcluster.cluster.launch.spec import LaunchSpec
from mlxcluster.transport.routes import Route

_serials = itertools.count()  # A topic can be published only once.


@dataclass(frozen=True)
class Contacts:
    key: str
    node: str
    view: View
    terms: dict[str, Any]
    takes_newcomers: bool = False
    # The rank has left the elastic part of its program.
    is_over: bool = False
    # The address at which a newcomer's agent reached `node`.
    address: str | None = None

    @staticmethod
    def published(store: LaunchSpec) -> dict[int, "Contacts"]:
        """The latest of each rank."""
        names = (topic.split("-") for topic in store.topics() if topic.startswith("contacts-"))
        last = dict(sorted((int(rank), int(serial)) for _, rank, serial in names))
        return {r: Contacts.parse(store.read(f"contacts-{r}-{n}")) for r, n in last.items()}

    @staticmethod
    def of(spec: LaunchSpec) -> "Contacts | None":
        with contextlib.suppress(OSError):  # The job may just have ended.
            return Contacts.published(spec).get(spec.rank)
        return None

    @property
    def is_first(self) -> bool:
        return self.view.nodes[0] == self.node

    @staticmethod
    def parse(raw: dict[str, Any]) -> "Contacts":
        return replace(Contacts(**raw), view=View.parse(raw["view"]))

    def publish(self, spec: LaunchSpec) -> None:
        with contextlib.suppress(OSError):  # The launcher, and its folder, may be gone.
            spec.publish(f"contacts-{spec.rank}-{next(_serials)}", asdict(self))

    def routes(self) -> dict[str, Route]:
        port = self.view.members[self.view.nodes.index(self.node)].port
        return {self.node: Route(self.address, port)} if self.address else {}

    def announce_exit(self) -> None:
        announce_exit(self.key, self.node, self.view.members)
