"""What a rank leaves on its launcher's board with each new membership.

From it the launcher knows that the job outlasts a loss, tells the others if this rank's process
ends, and under `-n` shows a node that comes later the way in.
"""

import contextlib
import itertools
from dataclasses import asdict, dataclass, replace
from typing import Any

from mlxcluster.cluster.survival.quorum import View
from mlxcluster.cluster.survival.roll import tell_of_exit
from mlxcluster.cluster.ticket import Ticket
from mlxcluster.transport.routes import Route

_serials = itertools.count()  # A topic is posted once.


@dataclass(frozen=True)
class Contacts:
    key: str
    node: str
    view: View
    terms: dict[str, Any]
    takes_newcomers: bool = False
    # The rank has left the part of its program that outlasts a loss.
    is_over: bool = False
    # Where a newcomer's launcher reached `node`.
    address: str | None = None

    @staticmethod
    def posted(board: Ticket) -> dict[int, "Contacts"]:
        """The last that each rank has left."""
        names = (topic.split("-") for topic in board.topics() if topic.startswith("contacts-"))
        last = dict(sorted((int(rank), int(serial)) for _, rank, serial in names))
        return {r: Contacts.parse(board.read(f"contacts-{r}-{n}")) for r, n in last.items()}

    @staticmethod
    def of(ticket: Ticket) -> "Contacts | None":
        with contextlib.suppress(OSError):  # The job, and its board, may have ended just now.
            return Contacts.posted(ticket).get(ticket.rank)
        return None

    @property
    def is_first(self) -> bool:
        return self.view.nodes[0] == self.node

    @staticmethod
    def parse(raw: dict[str, Any]) -> "Contacts":
        return replace(Contacts(**raw), view=View.parse(raw["view"]))

    def post(self, ticket: Ticket) -> None:
        with contextlib.suppress(OSError):  # The launcher, and its folder, may be gone.
            ticket.post(f"contacts-{ticket.rank}-{next(_serials)}", asdict(self))

    def routes(self) -> dict[str, Route]:
        port = self.view.members[self.view.nodes.index(self.node)].port
        return {self.node: Route(self.address, port)} if self.address else {}

    def tell_of_exit(self) -> None:
        tell_of_exit(self.key, self.node, self.view.members)
