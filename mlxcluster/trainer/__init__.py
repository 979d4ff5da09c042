"""A Trainer in Lightning's style, for torch and MLX models. docs/trainer.md is its manual.

One loop (`loop.py`) serves both frameworks, through a `Learner` that each one's Module supplies.
To use more processes, `ranks.py` runs the caller's script again on each, as Lightning does: that
rebuilds any model and any data set, and nothing has to be pickled.
"""
