"""Send an MLX array to a worker that has MLX, and get one back.

python scripts/examples/jobs/power_mlx.py

With `@mlxcluster.remote(accelerator="metal")`, it would wait for a Mac's GPU to be free.
"""

import mlx.core as mx

import mlxcluster


@mlxcluster.remote
def top_eigenvector(matrix: mx.array, rounds: int = 100) -> mx.array:
    vector = mx.ones(matrix.shape[0])
    for _ in range(rounds):
        vector = matrix @ vector
        vector /= mx.linalg.norm(vector)
    return vector


matrix = mx.array([[2.0, 1.0], [1.0, 3.0]])
vector = top_eigenvector.submit(matrix).result()
print(f"The top eigenvalue is {(vector @ matrix @ vector).item():.4f}")
