"""Running a `Command`: alone, as the launcher of its ranks, or as one of them."""

import sys
from pathlib import Path

from mlxcluster.cli.flags import Parser
from mlxcluster.cli.logs import Logs, open_console
from mlxcluster.cluster.local import launch
from mlxcluster.cluster.placement import PlacementSettings
from mlxcluster.cluster.rendezvous import Ticket, join
from mlxcluster.command import Command, Session
from mlxcluster.settings import read_yaml
from mlxcluster.tui.progress import Progress


def run_command(
    command: Command, name: list[str], arguments: list[str], ticket: Ticket | None
) -> None:
    """`name` is the words that lead to the command, such as `eval gsm8k`."""
    prog, schema = " ".join(["mlxcluster", *name]), command.settings
    parser = Parser(prog, usage=f"{prog} [flags]", description=command.description)
    parser.add_argument("--config", metavar="FILE", help="A YAML file of settings. Flags win.")
    parser.add_settings(schema)
    flags = parser.given(arguments)
    file = flags.pop("config", None)
    from_file = schema.check(read_yaml(Path(file).expanduser()), file) if file else {}
    settings = schema.merge(from_file, schema.check(flags))

    placed = {
        key: value for key, value in vars(settings).items() if hasattr(PlacementSettings, key)
    }
    placement, rank = PlacementSettings(**placed), ticket.rank if ticket else 0
    if placement.local and not ticket:
        launch([sys.executable, "-m", "mlxcluster", *name, *arguments], len(placement.slots()))
        return
    Logs(rank)
    with join(ticket, placement) as group:
        display = Progress(open_console(rank))
        command.run(settings, Session(group, display, lambda: placement.slots()[rank]))
