"""`mlxcluster run SCRIPT`: a user's program, as a lone rank, a launcher, or a launched rank."""

import importlib
import logging
import os
import sys
import types
from pathlib import Path

from mlxcluster.cli.flags import Parser
from mlxcluster.cli.logs import Logs
from mlxcluster.cluster import telemetry
from mlxcluster.cluster.launch.rank_env import read_rank_env
from mlxcluster.cluster.launch.start import launch
from mlxcluster.cluster.placement import PlacementSettings, links_from_environment
from mlxcluster.cluster.program import run_program, script_timeouts
from mlxcluster.cluster.shipping.bundle import FileBundle
from mlxcluster.errors import InputError
from mlxcluster.paths import user_path
from mlxcluster.settings import options

log = logging.getLogger(__name__)

PROG = "mlxcluster run"


def run(arguments: list[str]) -> None:
    parser = Parser(
        PROG,
        usage=f"{PROG} SCRIPT [flags] [-- the script's arguments]",
        description="Run a script that calls mlxcluster.init(). Flags that are not listed here go "
        "to the script, as does everything after --.",
    )
    parser.add_settings(PlacementSettings)
    cut = arguments.index("--") if "--" in arguments else len(arguments)
    typed, rest = parser.parse_known_args(arguments[:cut])
    if not rest or rest[0].startswith("-"):
        raise InputError(f"Name the script before its flags, as in: {PROG} train.py --local 2")
    given, rank_env = PlacementSettings.check(vars(typed)), read_rank_env()
    settings = PlacementSettings.merge(links_from_environment(), given)
    if not (script := user_path(rest[0])).is_file():
        where = f" on rank {rank_env.rank}'s machine" if rank_env.size > 1 else ""
        raise InputError(f"There is no script {script}{where}.")

    def with_its_folder() -> FileBundle:
        (bundle := FileBundle()).add_script(rest[0], script)
        return bundle

    if not rank_env.spec and rank_env.rank == 0:
        _warn_of_shared_flags(script, given)
    if settings.nodes or rank_env.is_nearby:
        Logs(0)
    if launch(settings, rank_env, ["run", *arguments], with_its_folder, script_timeouts(settings)):
        return

    if (backend := rank_env.entry.partition(":")[0] or settings.backend) != "auto":
        os.environ["MLXCLUSTER_BACKEND"] = backend
    if os.environ.get("MLXCLUSTER_BACKEND") == "mlx":
        settings.placement("mlx")
        importlib.import_module("mlxcluster.backends.mlx.setup")  # Before the script imports MLX.
    sys.argv = [str(script), *rest[1:], *arguments[cut + 1 :]]
    sys.path.insert(0, str(script.resolve().parent))
    with telemetry.watching(rank_env.name or settings.name or script.stem, rank_env.run_id):
        run_program(lambda: _execute(script), rank_env, given)


def _execute(script: Path) -> None:
    """As `python SCRIPT` would. Unlike runpy, this leaves it `__main__` until the process ends."""
    main, path = types.ModuleType("__main__"), str(script.absolute())
    main.__file__ = path
    sys.modules["mlxcluster.__main__"], sys.modules["__main__"] = sys.modules["__main__"], main
    exec(compile(script.read_bytes(), path, "exec", dont_inherit=True), vars(main))


def _warn_of_shared_flags(script: Path, given: dict[str, object]) -> None:
    source = script.read_bytes().replace(b"'", b'"')
    for flag in (options(PlacementSettings)[name].flag for name in given):
        if f'"{flag}"'.encode() in source:
            log.warning(f"{flag} went to mlxcluster. To give it to {script.name}, put it after --.")
