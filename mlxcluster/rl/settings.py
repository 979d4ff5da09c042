"""The settings that turn a completion into an episode of several turns."""

from dataclasses import dataclass

from mlxcluster.settings import Settings, setting

NONE = "none"


@dataclass(frozen=True, kw_only=True)
class EpisodeSettings(Settings):
    """Tools and environments."""

    tools: tuple[str, ...] = setting(
        (),
        "Functions that the model may call: a file's public ones, one of them, the built-in "
        "calculator, or none. Repeat it for several.",
        metavar="FILE.py[:function]",
    )
    environment: tuple[str, ...] = setting(
        (),
        "Makes an environment for each episode, as TRL's environment_factory does. It may also be "
        "textarena:GAME. Give several as NAME=..., and a row's environment column picks one.",
        metavar="FILE.py:Class",
    )
    max_tool_calling_iterations: int | None = setting(
        None,
        "The most turns of an episode whose calls are answered. By default only --max-tokens "
        "limits it.",
        at_least=0,
    )
    tool_timeout: float = setting(
        60.0,
        "How long a tool or an environment's method may take. The model gets an error in place of "
        "a late result.",
        metavar="SECONDS",
        above=0,
    )
