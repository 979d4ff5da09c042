"""TextArena's games for one player, as environments that talk."""

import contextlib
import functools
import random
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from mlxcluster.errors import InputError, did_you_mean

PREFIX = "textarena:"
_GLOBAL_RANDOM = threading.Lock()


def factory(game: str) -> Callable[[], Any]:
    try:
        import textarena
        from textarena.envs.registration import ENV_REGISTRY
    except ImportError as error:
        raise InputError(f"{PREFIX}{game} needs: pip install 'mlxcluster[textarena]'") from error
    if game not in ENV_REGISTRY:
        raise InputError(f"TextArena has no game {game!r}.{did_you_mean(game, ENV_REGISTRY)}")
    return functools.partial(textarena.make, game)


def adapted(environment: Any) -> Any:
    """So that a user's factory may also return one of its games."""
    is_a_game = isinstance(environment, getattr(sys.modules.get("textarena"), "Env", ()))
    return TextArena(environment) if is_a_game else environment


class TextArena:
    """A chat holds the history already, so wrappers that repeat it each turn are left out."""

    def __init__(self, game: Any) -> None:
        import textarena

        self._formats: list[Callable[[str], str]] = []
        while isinstance(game, textarena.Wrapper):
            if isinstance(game, textarena.ActionWrapper):
                self._formats.append(game.action)
            game = game.env
        self.game, self._random_state = game, random.getstate()
        self.name: str = getattr(game, "env_id", type(game).__name__)

    def reset(self, seed: int) -> str:
        with self._own_random():
            self.game.reset(num_players=1, seed=seed)
        return self._news()

    def on_reply(self, text: str) -> str | None:
        for format_ in self._formats:
            text = format_(text)
        with self._own_random():
            is_over, _ = self.game.step(text)
        return None if is_over else self._news()

    def get_reward(self) -> float:
        """A game that --max-tokens broke off is forfeited, or stalling would beat losing."""
        for _ in range(self.game.state.error_allowance + 1):
            if not self.game.state.done:
                self.on_reply("")  # An invalid move.
        rewards = self.game.state.rewards
        return rewards[0] if rewards else 0.0

    def _news(self) -> str:
        player, observations = self.game.get_observation()
        return "\n".join(str(text) for sender, text, _ in observations if sender != player)

    @contextlib.contextmanager
    def _own_random(self) -> Iterator[None]:
        """The games draw from Python's global generator, and several are played at once."""
        with _GLOBAL_RANDOM:
            random.setstate(self._random_state)
            yield
            self._random_state = random.getstate()
