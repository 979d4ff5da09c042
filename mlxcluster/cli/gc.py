"""`mlxcluster gc`."""

import contextlib
from dataclasses import dataclass

from mlxcluster import units
from mlxcluster.cli.subcommands import JsonSettings, print_json
from mlxcluster.command import Command, Session
from mlxcluster.jobs import files
from mlxcluster.jobs.client import Client
from mlxcluster.jobs.spec import QueueSettings
from mlxcluster.settings import setting


@dataclass(frozen=True, kw_only=True)
class GcSettings(QueueSettings, JsonSettings):
    """Removing."""

    older_than: str = setting("7d", "What ended this long ago, such as 12h or 1d.", metavar="TIME")
    dry_run: bool = setting(False, "Say what would go, and remove nothing.")


def run(settings: GcSettings, session: Session) -> None:
    age_s, dry_run = units.parse_duration(settings.older_than, "--older-than"), settings.dry_run
    with contextlib.closing(Client(settings.target)) as client:
        removed = client.ask("gc", older_than_s=age_s, dry_run=dry_run)
    if not dry_run:  # A client's own copies of the outputs that it fetched.
        removed["freed_bytes"] += files.sweep_cache(age_s)
    if settings.json:
        return print_json(removed)
    jobs, size = units.count(len(removed["jobs"]), "job"), units.size(removed["freed_bytes"])
    print(f"{'Would remove' if dry_run else 'Removed'} {jobs}, and {size} of files and output.")


COMMAND = Command("Remove finished jobs with their files, and old cached files.", GcSettings, run)
