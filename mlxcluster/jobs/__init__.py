"""A job queue over the user's machines. docs/jobs.md is the manual.

A client (`client.py`) submits a job to a queue (`queue/`), which places it on workers (`worker/`).
A job is a list of tasks: one for a command, and one for each call of a Python function
(`functions/`). A Trainer (`mlxcluster/trainer/`) submits its script as a command.

Whatever a submit imports adds to its latency, so heavy imports are made where needed.
"""

from pathlib import Path

from mlxcluster.cluster import keys


def state_folder() -> Path:
    """Private, since it holds users' files and output."""
    folder = keys.home().absolute() / "jobs"
    keys.home_key()  # Makes the state folder, or says why it cannot.
    folder.mkdir(mode=0o700, exist_ok=True)
    return folder
