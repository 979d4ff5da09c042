"""The two training examples in one job. Their networks have the same parameter names.

mlxcluster run scripts/examples/train_mixed.py --local mlx,torch
"""

import mlxcluster

if mlxcluster.init().backend == "mlx":
    from train_mlx import main
else:
    from train_torch import main

main()
