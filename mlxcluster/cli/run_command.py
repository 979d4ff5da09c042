"""Running a `Command`: alone, as the launcher of its ranks, or as one of them."""

import contextlib
import os

from mlxcluster.cli.flags import Parser
from mlxcluster.cli.logs import Logs, open_console
from mlxcluster.cluster import telemetry
from mlxcluster.cluster.launch.rank_env import RankEnv, read_rank_env
from mlxcluster.cluster.launch.start import launch
from mlxcluster.cluster.placement import Placement, PlacementSettings, links_from_environment
from mlxcluster.cluster.rendezvous.join import join
from mlxcluster.cluster.shipping.bundle import FileBundle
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
    placing, rank_env = PlacementSettings(**placed), read_rank_env() if takes_ranks else RankEnv()
    # Under -n, each node has a terminal of its own.
    voice = 0 if command.is_watched and rank_env.is_nearby else rank_env.rank
    logs = Logs(voice)

    def checked_inputs() -> FileBundle:
        from mlxcluster.cli.inputs import pack  # Lazy, since it imports all that models need.

        command.check(settings)
        return pack(vars(settings) | {"config": file})

    for variable, value in command.local_variables.items() if placing.local else ():
        os.environ.setdefault(variable, value)
    whole = settings if isinstance(settings, PlacementSettings) else placing  # With its URLs.
    if (placing.local or placing.hostfile or placing.nodes) and not rank_env.spec:
        arguments = [*arguments, *command.arguments_for_ranks(settings)]
    if launch(whole, rank_env, [*name, *arguments], checked_inputs):
        return
    logs.display_console = console = open_console(voice)
    display = Progress(console)

    def placement() -> Placement:  # Alone, a command that needs no framework runs without one.
        return placing.placement(rank_env.entry, rank_env.natural_backend)

    watched = telemetry.watching(rank_env.name or placing.cluster_name, rank_env.run_id)
    with (
        watched if command.is_watched else contextlib.nullcontext(),
        join(rank_env, placing, placement())
        if rank_env.size > 1 or command.is_watched
        else Group() as group,
    ):
        command.run(settings, Session(group, display, placement, rank_env))
