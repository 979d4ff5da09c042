"""A learning-rate sweep. Each trial is a job, and is shown as soon as it ends.

python scripts/examples/jobs/sweep.py
"""

from concurrent.futures import as_completed

import numpy as np

import mlxcluster

# Values that the function uses travel with it.
random = np.random.default_rng(0)
X = random.normal(size=(600, 8))
Y = X @ random.normal(size=8) + random.normal(0, 0.1, size=600)


@mlxcluster.remote(retries=1, timeout="5m")
def trial(lr: float, steps: int = 20) -> dict:
    weights, (x, y), (held_x, held_y) = np.zeros(8), (X[:500], Y[:500]), (X[500:], Y[500:])
    for _ in range(steps):
        weights -= lr * 2 * x.T @ (x @ weights - y) / len(y)
    return {"lr": lr, "val_loss": np.mean((held_x @ weights - held_y) ** 2), "weights": weights}


futures = [trial.submit(lr) for lr in (0.001, 0.01, 0.3, 1.0)]
for future in as_completed(futures):
    print("lr {lr:<6} val_loss {val_loss:.4g}".format(**future.result()))
best = min((future.result() for future in futures), key=lambda result: result["val_loss"])
print(f"The best learning rate is {best['lr']}")
