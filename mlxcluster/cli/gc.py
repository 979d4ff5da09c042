"""`mlxcluster gc`."""

import contextlib
from dataclasses import dataclass

from mlxcluster import units
from mlxcluster.cli.subcommands import JsonSettings, print_json
from mlxcluster.cluster.shipping import transfer
from mlxcluster.command import Command, Session
from mlxcluster.jobs.client import Client
from mlxcluster.jobs.spec import QueueSettings
from mlxcluster.settings import setting


@dataclass(frozen=True, kw_only=True)
class GcSettings(QueueSettings, JsonSettings):
    """Removing."""

    older_than: str = setting("7d", "What ended this long ago, such as 12h or 1d.", metavar="TIME")
    dry_run: bool = setting(False, "Say what would go, and remove nothing.")
    held: bool = setting(False, "Also outputs that workers still hold. They are the only copy.")


def run(settings: GcSettings, session: Session) -> None:
    age_s, dry_run = units.parse_duration(settings.older_than, "--older-than"), settings.dry_run
    # This machine's own cache goes first: on a full disk, a private queue needs room to start.
    freed = 0 if dry_run else transfer.sweep_cache(age_s)
    with contextlib.closing(Client(settings.target)) as client:
        removed = client.ask("gc", older_than_s=age_s, dry_run=dry_run, held=settings.held)
    removed["freed_bytes"] += freed
    if settings.json:
        return print_json(removed)
    jobs, size = units.count(len(removed["jobs"]), "job"), units.size(removed["freed_bytes"])
    print(f"{'Would remove' if dry_run else 'Removed'} {jobs}, and {size} of files and output.")
    for job in removed["held"]:
        print(f"Job {job} is kept, since a worker holds its outputs: mlxcluster job fetch {job}")


COMMAND = Command("Remove finished jobs with their files, and old cached files.", GcSettings, run)
