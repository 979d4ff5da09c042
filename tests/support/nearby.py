"""Three hosts on a switch, with state folders and working folders of their own."""

import shlex
from pathlib import Path

from tests.support.jobs import MLXCLUSTER


def three_hosts(jobs, lab):
    """`on(i, line)` runs mlxcluster on host i. Only host 0 can see the test's folder."""
    hosts, folder = lab.hosts(3), Path.cwd()
    switch = lab.switch(hosts)

    def run(i, line, *, hiding=(), **env):
        if i:
            Path(f"host-{i}").mkdir(exist_ok=True)
            hide = "".join(f"mount -t tmpfs none {shlex.quote(str(path))} && " for path in hiding)
            inside = ["sh", "-c", f'cd host-{i} && {hide}exec "$@"', "sh"]
        else:
            inside = []
        command = [*hosts[i].prefix, *inside, *MLXCLUSTER, *shlex.split(line)]
        return jobs.start(command, MLXCLUSTER_HOME=folder / f"home-{i}", **env)

    run.hosts, run.switch = hosts, switch
    return run
