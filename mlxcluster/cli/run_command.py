"""Running a `Command`: alone, as the launcher of its ranks, or as one of them."""

import contextlib
import os

from mlxcluster.cli.flags import Parser
from mlxcluster.cli.inputs import pack
from mlxcluster.cli.logs import Logs, open_console
from mlxcluster.cluster import live
from mlxcluster.cluster.launch import launch
from mlxcluster.cluster.nearby.parcels import Parcel
from mlxcluster.cluster.placement import PlacementSettings, Slot, links_from_environment
from mlxcluster.cluster.rendezvous import join
from mlxcluster.cluster.seat import Seat, find_seat
from mlxcluster.collectives import Group
from mlxcluster.command import Command, Session
from mlxcluster.paths import user_path
from mlxcluster.settings import read_yaml
from mlxcluster.tui.progress import Progress


def run_command(command: Command, name: list[str], arguments: list[str]) -> None:
    """`name` is the words that lead to the command, such as `eval gsm8k`."""
    prog, schema = " ".join(["mlxcluster", *name]), command.settings
    parser = Parser(prog, usage=f"{prog} [flags]", description=command.description)
    parser.add_argument("--config", metavar="FILE", help="A YAML file of settings. Flags win.")
    parser.add_settings(schema)
    flags = parser.given(arguments)
    file = flags.pop("config", None)
    from_file = schema.check(read_yaml(user_path(file)), file) if file else {}
    takes_ranks = issubclass(schema, PlacementSettings)
    links = links_from_environment() if takes_ranks else {}
    settings = schema.merge(links, from_file, schema.check(flags))

    placed = {
        key: value for key, value in vars(settings).items() if hasattr(PlacementSettings, key)
    }
    placement, seat = PlacementSettings(**placed), find_seat() if takes_ranks else Seat()
    voice = 0 if command.is_watched and seat.is_nearby else seat.rank  # Each has a terminal.
    logs = Logs(voice)

    def checked_inputs() -> Parcel:
        command.check(settings)
        return pack(vars(settings) | {"config": file})

    for variable, value in command.local_variables.items() if placement.local else ():
        os.environ.setdefault(variable, value)
    whole = settings if isinstance(settings, PlacementSettings) else placement  # With its URLs.
    if launch(whole, seat, [*name, *arguments], checked_inputs):
        return
    logs.display_console = console = open_console(voice)
    display = Progress(console)

    def slot() -> Slot:  # Alone, a command that needs no framework runs without one.
        return placement.slot(seat.entry, seat.natural_backend)

    watched = live.watching(seat.name or placement.cluster_name, seat.run_id)
    with (
        watched if command.is_watched else contextlib.nullcontext(),
        join(seat, placement, slot()) if seat.size > 1 or command.is_watched else Group() as group,
    ):
        command.run(settings, Session(group, display, slot, seat))
