"""Going on when a rank is lost, and taking in one that comes. docs/survival.md is the manual.

There is no coordinator to lose. Ranks tell each other how they stand (`roll.py`), apply one rule
to what they hear (`quorum.py`) and form the next group (`search.py`). Two halves that both went on
say who won when they meet (`reunion.py`). `fleet.py` is the part that a training loop sees.
"""
