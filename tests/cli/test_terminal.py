"""A run and its terminal: the dashboard, a hang-up, a broken pipe, --detach and stop."""

import contextlib
import os
import re
import subprocess
from pathlib import Path

import psutil
import pytest

from mlxcluster.cli.streams import Lines
from mlxcluster.cluster.telemetry import registry
from tests.support import LIGHT_BACKEND, needs_posix
from tests.support.jobs import MLXCLUSTER, until
from tests.support.runs import all_gone, light_run
from tests.support.terminal import Terminal, needs_tmux

pytestmark = needs_posix

COUNTER = """
step = 0
try:
    while not os.path.exists("enough"):
        time.sleep(0.3 if group.rank else 0.05)
        assert not os.path.exists("fail"), "told to"
        group.barrier()
        mlxcluster.report(step=(step := step + 1), loss=1 / step)
finally:
    print("the last word", flush=True)
"""


@pytest.fixture
def terminal(jobs):
    jobs.script(COUNTER)
    with contextlib.closing(Terminal()) as opened:
        yield opened


def step():
    return max((now["step"] or 0 for _, now in registry.live_runs()), default=0)


def logged():
    return "".join(path.read_text() for path in Path("home/logs").glob("*.log"))


def assert_is_as_it_was(terminal):
    modes = [terminal.ask(name) for name in ("alternate_on", "mouse_any_flag", "cursor_flag")]
    assert modes == ["0", "0", "1"]
    terminal.press("stty -a | grep -o '.icanon\\|.echo '; echo checked=$?", "Enter")
    assert re.search(r"\n icanon\n.echo *\nchecked=0", terminal.wait_for("checked=0"))


@needs_tmux
def test_the_dashboard_opens_takes_keys_and_gives_way_to_plain_lines(terminal):
    terminal.mlxcluster("run script.py --local 2 --name demo")
    terminal.wait_for("demo  ● running  2 nodes", "holds the others up", "loss 0.", "q close")
    terminal.press("Down", "Enter", "l")
    terminal.wait_for("logs of rank 1", " step ")
    terminal.press("q")
    terminal.wait_for(f"[1] step {step() + 8} ")
    terminal.press("C-c")
    terminal.wait_for("[0] the last word", "Interrupted.", "exit=130")
    assert_is_as_it_was(terminal)


@needs_tmux
@pytest.mark.parametrize("end", ["ctrl-c", "error", "killed dashboard"])
def test_the_last_words_are_on_the_screen_after_the_dashboard(terminal, end):
    terminal.mlxcluster("run script.py")
    terminal.wait_for("q close")
    processes = terminal.processes()
    if end == "ctrl-c":
        terminal.press("C-c")
        terminal.wait_for("the last word\n", "Interrupted.\nexit=130")
    elif end == "error":
        Path("fail").touch()
        terminal.wait_for("the last word\n", "AssertionError: told to\nexit=1")
    else:
        next(p for p in processes if "mlxcluster.tui.dashboard" in p.cmdline()).kill()
        until(lambda: terminal.ask("alternate_on") == "0")
        Path("enough").touch()
        terminal.wait_for("the last word\nexit=0")
    assert all_gone(processes)
    assert_is_as_it_was(terminal)


@needs_tmux
@pytest.mark.parametrize(("flags", "shown"), [("--local 2", "q close"), ("--no-tui", "step 40 ")])
def test_a_run_outlives_its_terminal_and_stop_ends_it(terminal, jobs, flags, shown):
    terminal.mlxcluster(f"run script.py --name demo {flags}")
    terminal.wait_for(shown)
    processes = terminal.processes()
    terminal.hang_up()
    later = step() + 5
    until(lambda: step() > later)
    assert "Stopped  demo, at step " in jobs.mlxcluster("stop DEMO").finish().ok().out
    assert all_gone(processes)
    assert "the last word\n" in logged() and "\x1b" not in logged()


@needs_tmux
def test_a_message_gets_a_line_of_its_own_above_the_live_one(terminal):
    terminal.mlxcluster(f"train {light_run()} --backend {LIGHT_BACKEND} --no-tui")
    terminal.wait_for("grad ")
    terminal.press("C-c")
    assert re.search(r"(?m)^Step \d+ is saved", terminal.wait_for("exit=130"))


def test_a_run_outlives_its_pipe(jobs):
    script = jobs.script("for i in range(50_000): print(i)\nopen('done', 'w').close()")
    with subprocess.Popen([*MLXCLUSTER, "run", script], stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"0\n"
    assert process.returncode == 0 and Path("done").exists()
    assert logged().endswith("\n49999\n")


@needs_tmux
def test_a_detached_run_is_watched_and_stopped_by_name(terminal, jobs):
    out = jobs.mlxcluster("run script.py --detach --name 'my run'").finish().ok().out
    process = psutil.Process(int(re.search(r"as process (\d+)", out)[1]))
    try:
        assert "mlxcluster dashboard 'my run'\n" in out and "mlxcluster stop 'my run'\n" in out
        assert os.getsid(process.pid) == process.pid and step() > 0
        terminal.mlxcluster("dashboard")
        terminal.wait_for("my run  ● running")
        terminal.press("C-c")
        terminal.wait_for("exit=0")
        assert process.is_running()
        jobs.mlxcluster("stop").finish().ok()
        assert all_gone([process])
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    assert "the last word" in Path(re.search(r"Out +(.*)", out)[1]).read_text()
    assert "my run  ● stopped" in jobs.mlxcluster("dashboard").finish().ok().out


def test_a_detached_run_that_cannot_start_shows_its_error_and_exit_code(jobs):
    result = jobs.mlxcluster("run absent.py --detach").finish()
    assert "Detached" not in result.fails(2, "There is no script absent.py").out


def test_the_flags_are_in_the_help_and_go_to_a_script_only_after_two_dashes(jobs, cli):
    assert "--detach" in cli.command("join --help").out
    script = jobs.script("print(sys.argv[1:])", init="")
    out = jobs.mlxcluster(f"run {script} --no-tui -- --detach").finish().ok().out
    assert out == "['--detach']\n"


def test_a_progress_bar_is_held_as_its_last_form():
    lines = Lines()
    assert lines.feed(b"one\r\n\r10%\r20%") == [b"one\r\n"]
    assert lines.feed(b"\r100%\ntw") + lines.feed(b"o\n") == [b"\r100%\n", b"two\n"]
