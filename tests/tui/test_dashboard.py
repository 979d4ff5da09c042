"""The dashboard under Textual's pilot, and the commands that find a run."""

import asyncio
import json
import random
import shutil
import threading
from pathlib import Path

import pytest
from rich.cells import cell_len

from mlxcluster.cluster import telemetry
from mlxcluster.cluster.telemetry import registry
from mlxcluster.cluster.telemetry.monitor import Monitor
from mlxcluster.cluster.telemetry.run_state import RunState
from mlxcluster.tui.dashboard import app, pages, plots
from tests.support import ROOT
from tests.support.jobs import until

FIXTURES = ROOT / "tests" / "fixtures"
NASTY = "[bold]x[/] \x1b[2J\x07 日本語\ud800\ttab\nline " * 20


def fleet(size, text="A summary."):
    run_state = RunState("demo", "run", "running", total_steps=100)
    run_state.regroup([f"n{rank}" for rank in range(size + 1)])
    for rank in range(size + 1):
        row = {"host": f"host-{rank}", "backend": "torch", "device": "cuda:0", "status": "sampling"}
        row |= {"step": 40, "loss": -0.1234, "grad_norm": 0.5, "tokens_per_s": 1234, "sync_s": 0.12}
        row |= {"bytes_per_s": 2.5e7, "memory_bytes": 3.2e9, "waiting": 0.05 if rank == 1 else 0.6}
        run_state.hear(f"n{rank}", row)
        run_state.log(f"n{rank}", f"said by {rank}. {text}", "info")
    run_state.regroup(run_state.members[:-1])
    run_state.log("n0", f"host-{size} was lost. {text}", "event")
    for step in range(1, 41):
        run_state.metrics({"step": step, "loss": 1 / step, "reward": step / 40, "grad_norm": 0.5})
    run_state.metrics({"step": 40, "val_reward": 0.9})
    run_state.samples(
        [{"prompt": text, "completion": f"{r} {text}", "reward": r} for r in (1, 3, 2)]
    )
    return run_state


def piloted(first, script, size=(80, 24), poll=lambda: None, **options):
    """`script(press)`, where `press(*keys)` gives the text that Textual then has on its screen."""
    dashboard = app.Dashboard(first, poll, **options)

    async def drive():
        async with dashboard.run_test(size=size) as pilot:

            async def press(*keys):
                await pilot.press(*keys)
                await pilot.pause()
                rows = dashboard.screen._compositor.render_strips()
                return "\n".join(row.text for row in rows)

            await script(press)

    asyncio.run(drive())
    return dashboard


@pytest.mark.parametrize("size", [(80, 24), (170, 50)])
def test_the_first_page_has_everything(size):
    async def script(press):
        screen = await press()
        row = next(line for line in screen.split("\n") if "host-2 " in line)
        cells = "2 host-2 torch:cuda:0 sampling 40 -0.123 0.500 1.2k 120ms 25M 3.2G"
        assert row.split()[:11] == cells.split()
        for text in (
            "3 nodes, 1 lost",
            "step 40/100",
            "rank 1 (host-1) holds the others up: they wait 60% of the time",
            "host-3 was lost",
            "reward 1.000 ● held out 0.900",
            "loss 0.025",
            "best  +3.000 3 A summary.",
            "worst +1.000 1 A summary.",
            "said by 2",
            "q close",
        ):
            assert text in screen

    piloted(fleet(3).snapshot(), script, size)


def test_the_keys_reach_every_one_of_32_ranks_and_its_logs():
    async def script(press):
        assert "host-31" not in (await press()).split("holds")[0]
        assert "↕ 32/33" in (screen := await press("end", "up")) and "31 host-31" in screen
        assert "rank 31 (host-31)" in await press("enter")
        screen = await press("l")
        assert "said by 31" in screen and "said by 30" not in screen
        screen = await press("left")
        assert "said by 30" in screen and "said by 31" not in screen
        screen = await press("escape", "l")
        assert "all nodes" in screen and "was lost" in screen and "said by 0." not in screen
        assert "said by 0." in await press("home")
        assert "the worst one's prompt" in await press("s")
        assert "The run goes on" in await press("question_mark")
        assert "grad_norm 0.500" in await press("escape", "right")
        await press("q")

    assert not piloted(fleet(32).snapshot(), script).return_value


def test_it_follows_the_run_says_when_news_stops_and_closes_with_it(monkeypatch):
    monkeypatch.setattr(app, "POLL_S", 0.02)
    monkeypatch.setattr(app, "NO_NEWS_S", 0.3)
    news = [fleet(2).snapshot()]

    async def script(press):
        news.append(news[0] | {"name": "renamed"})
        while "renamed  ● no news for" not in await press():
            await asyncio.sleep(0.05)
        news.append(news[0] | {"state": "finished"})
        await asyncio.sleep(1)

    assert piloted(news[0], script, poll=lambda: news[-1], owns_run=True).return_code == 0


def test_every_page_fits_any_screen_and_shows_any_text_as_text():
    snapshot, rng = fleet(5, NASTY).snapshot(), random.Random(0)
    odd = {"host": NASTY, "loss": "nan", "step": 1e200, "sync_s": [], "reported": {NASTY: NASTY}}
    snapshot["nodes"][0] |= odd
    snapshot |= {"name": NASTY, "error": NASTY}
    for shown in (snapshot, RunState("new", "run", "starting").snapshot()):
        for _ in range(150):
            width, height = rng.randint(5, 220), rng.randint(3, 70)
            page = rng.choice(["overview", "overview", "node", "logs", "samples", "help"])
            place = pages.Place(
                page, rng.randint(-2, 9), rng.randint(-2, 9), None, rng.randint(0, 9)
            )
            lines = pages.draw(shown, place, width, height, quiet_s=0, owns_run=False)
            texts = ["".join(text for text, _ in line) for line in lines]
            assert len(texts) == height and max(map(cell_len, texts)) <= width
            assert "".join(texts).isprintable()


def test_a_plot_puts_its_dots_where_the_values_are():
    curves = {"x": {"last": 3, "steps": [0, 1, 2, 3], "values": [0, 1, 2, 3]}}
    assert plots.plot(curves, "x", 4, 3)[1] == [("0┤", plots.GREY), ("⡠⠊", plots.BLUE)]


def test_a_finished_run_is_shown_from_its_journals_and_its_last_picture(jobs, cli):
    shutil.copytree(FIXTURES / "format-1" / "full", "run")
    out = cli.command("dashboard run/step-000001").ok().out
    assert (
        "● ended" in out and "step 3" in out and "loss 0.612" in out and "val_reward -0.400" in out
    )
    shutil.copy(FIXTURES / "dashboard-1" / "dashboard.json", "run")
    out = cli.command("dashboard run").ok().out
    assert "demo  ● killed  2 nodes, 1 lost" in out and "host-1" in out and "loss 0.612" in out

    whole = json.loads(Path("run/dashboard.json").read_text())
    for damage in ({"format": 2}, {"nodes": [3]}, {"curves": {"x": {}}}, {"step": "3"}):
        Path("run/dashboard.json").write_text(json.dumps(whole | damage))
        assert "● ended" in cli.command("dashboard run").ok().out
    Path("run/metrics.jsonl").write_text("")
    cli.command("dashboard run").fails(2, "has no step yet")


def test_runs_are_told_apart_by_name_id_or_folder(jobs, cli):
    cli.command("stop").fails(2, "No run is live")
    with Monitor("twin", "id-a", "running") as a, Monitor("twin", "id-b", "running") as b:
        a.plan(11, Path("a"), [])
        b.update({"step": 22})
        b.stop_requested()
        until(lambda: telemetry.snapshot("id-a")["folder"] and telemetry.snapshot("id-b")["step"])
        cli.command("stop twin").fails(2, "Several runs", "id-a", "id-b")
        assert "step 22" in cli.command("dashboard id-b").ok().out
        assert "step 22" not in cli.command("dashboard ./a/").ok().out
        cli.command("stop id-b --timeout 0.1").fails(1, "has not ended within 0.1 s")
        assert not a.entry.is_asked_to_stop


def test_stop_waits_until_the_run_has_saved(jobs, cli):
    def train():
        with Monitor("demo", "run", "starting") as monitor:
            monitor.plan(9, Path("run"), [])
            until(monitor.stop_requested)
            monitor.metrics({"step": 4, "loss": 1.0})
            Path("run/latest").mkdir(parents=True)

    (thread := threading.Thread(target=train)).start()
    until(registry.live_runs)
    out = cli.command("stop demo").ok().out
    assert "demo, at step 4" in out and "mlxcluster train -r " in out
    thread.join()
