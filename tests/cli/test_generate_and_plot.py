import io
from pathlib import Path

from mlxcluster.cli.plot import draw
from mlxcluster.tui.progress import harmless
from tests.support.runs import read


def test_generate_answers_as_the_evaluation_did(cli, monkeypatch):
    cli.train("--system-prompt 'Be short.'").ok()
    cli.command("eval summarization --checkpoint-dir run --no-judge --out out").ok()
    row = read("out/rollouts.json")[0]
    expected = harmless(row["generated"]) + "\n"
    assert (
        cli.command(f"generate run --max-tokens 12 --prompt '{row['document']}'").ok().out
        == expected
    )
    monkeypatch.setattr(
        "sys.stdin", io.TextIOWrapper(io.BytesIO(f"{row['document']}\r\n".encode()))
    )
    assert cli.command("generate --model run/latest --max-tokens 12").ok().out == expected
    cli.command("generate run --prompt ' '").fails(2, "The prompt is empty")


def test_the_seed_decides_a_sample(cli, tiny):
    line = f"generate {tiny('llama')} --prompt Hi --temperature 1 --seed"
    first, again, other = (cli.command(f"{line} {seed}").ok().out for seed in (1, 1, 2))
    assert first == again != other


def test_plot_writes_a_picture(cli):
    cli.train().ok()
    cli.train("--out 'other $x^$'").ok()
    cli.command("plot run").ok()
    assert Path("run/curves.png").read_bytes().startswith(b"\x89PNG")
    cli.command("plot run 'other $x^$' --metric reward --out both.svg").ok()
    assert "<svg" in Path("both.svg").read_text("utf-8")
    cli.command("plot run --metric rewrd").fails(2, "Did you mean reward")
    cli.command("plot nowhere").fails(2, "nowhere holds no metrics.jsonl")
    cli.command("plot run --out posts.jsonl").fails(2, "must end in .png")


def test_a_panel_shows_training_and_held_out_values():
    lines = [{"step": 0, "val_loss": 3.0}, {"step": 1, "loss": 2.0}, {"step": 2, "loss": None}]
    raw, _, held_out, *_ = draw({"run": lines}, ["loss"]).axes[0].lines
    assert (raw.get_xydata().tolist(), held_out.get_xydata().tolist()) == ([[1, 2]], [[0, 3]])
