"""A tool, an environment and a reward, as TRL takes them."""

import random


def add(a: int, b: int) -> int:
    """Adds.

    Args:
        a: One number.
        b: Another.
    """
    return a + b


class Counter:
    def reset(self, goal, **_):
        self.goal, self.count = goal, random.randrange(3)
        return f" From {self.count}, reach {goal}."

    def push(self, by: int) -> dict:
        """Counts on.

        Args:
            by: How far.
        """
        if by == 8:
            raise ValueError("Too far")
        self.count += by
        return {"count": self.count}

    def get_reward(self):
        return -abs(self.goal - self.count) / 10


def effort(completions, environments, completion_ids, **_):
    assert all(isinstance(x, Counter) for x in environments), "this file should run once"
    results = [sum(message["role"] == "tool" for message in chat) for chat in completions]
    rows = zip(results, environments, completion_ids, strict=True)
    return [n / 4 + environment.count / 16 + len(ids) / 256 for n, environment, ids in rows]
