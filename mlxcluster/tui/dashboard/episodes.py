"""An episode, turn by turn."""

from mlxcluster.cluster.telemetry.run_state import Row
from mlxcluster.tui.dashboard.lines import BLUE, GREY, ORANGE, Line, one_line, wrap

ROLE_WIDTH = 11
_STYLES = {"assistant": "", "call": BLUE, "tool": ORANGE, "user": ORANGE}
_ENDINGS = {"length": "--max-tokens", "iterations": "--max-tool-calling-iterations"}


def in_brief(sample: Row) -> str:
    return " → ".join(turn["text"] for turn in sample["turns"] if turn["role"] != "reasoning")


def in_full(sample: Row, width: int) -> list[Line]:
    """The prompt is grey, and what the model was told after it orange."""
    lines: list[Line] = []
    styled = [(turn, GREY) for turn in sample["asked"]]
    styled += [(turn, _STYLES.get(turn["role"], GREY)) for turn in sample["turns"]]
    for turn, style in styled:
        for i, part in enumerate(wrap(turn["text"].strip("\n"), width - ROLE_WIDTH)):
            role = "" if i else one_line(turn["role"])
            lines.append([(role.ljust(ROLE_WIDTH), GREY), (part, style)])
    if flag := _ENDINGS.get(sample["ended"]):
        lines.append([(f"Broken off by {flag}.", GREY)])
    return lines
