import io

import pytest
from rich.console import Console

from mlxcluster.tui.progress import Progress, sparkline


@pytest.mark.parametrize("terminal", [False, True])
def test_users_text_stays_text(terminal):
    console = Console(file=io.StringIO(), force_terminal=terminal, width=200)
    Progress(console).summary({"After": "[red]x[/red] :smile: \x1b[2J\x07\r"})
    assert r"[red]x[/red] :smile: \x1b[2J\x07\r" in console.file.getvalue()


def test_the_live_line_shows_the_phase_the_time_left_and_the_trend_in_80_columns():
    display = Progress(Console(file=io.StringIO()))
    display.start(0, 10)
    for step, reward in enumerate([-1.0, -0.5, 0.0], 1):
        display.metrics({"step": step, "loss": 0.0, "reward": reward, "step_seconds": 10.0})
    display.phase("sampling")
    screen = Console(file=io.StringIO(), width=80)
    screen.print(display)
    [line] = screen.file.getvalue().splitlines()
    assert all(part in line for part in ("sampling", "01:10 left", "reward ▁▅█"))


def test_a_flat_sparkline():
    assert sparkline([2.0, 2.0]) == "▁▁"
