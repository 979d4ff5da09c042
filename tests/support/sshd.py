"""OpenSSH servers on hosts, with keys in the current folder."""

import getpass
import shutil
from pathlib import Path

import pytest

from tests.support import PYTHONPATH
from tests.support.hosts import shell

SERVER = """\
Port {port}
HostKey {folder}/host-key
AuthorizedKeysFile {folder}/user-key.pub
PidFile none
StrictModes no
UsePAM no
PermitRootLogin yes
PermitUserRC no
SetEnv PYTHONPATH={path} OMP_NUM_THREADS=1
"""
EVERY_HOST = """\
Host *
  User {user}
  IdentityFile {folder}/user-key
  UserKnownHostsFile {folder}/known-hosts
  StrictHostKeyChecking accept-new
  LogLevel ERROR
"""


def start_sshd(jobs, ports, names):
    """A server on each host of `ports`. Gives the client's command, which knows these `names`."""
    if not all(map(shutil.which, ("ssh", "sshd"))):
        pytest.skip("OpenSSH is not on the PATH")
    folder = Path.cwd()
    for key in ("host-key", "user-key"):
        shell(f"ssh-keygen -q -t ed25519 -N '' -f {key}")
    Path("/run/sshd").mkdir(exist_ok=True)
    Path("ssh.conf").write_text(names + EVERY_HOST.format(folder=folder, user=getpass.getuser()))
    for host, port in ports.items():
        Path(f"{port}.conf").write_text(SERVER.format(folder=folder, port=port, path=PYTHONPATH))
        sshd = [shutil.which("sshd"), "-D", "-e", "-f", folder / f"{port}.conf"]
        jobs.start([*host.prefix, *sshd]).wait_for("listening")
    return f"{shutil.which('ssh')} -F {folder}/ssh.conf"
