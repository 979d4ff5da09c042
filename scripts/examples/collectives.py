"""A tour of `Group`, on whichever framework each rank has.

mlxcluster run scripts/examples/collectives.py --local mlx,torch,torch
"""

import numpy as np

import mlxcluster

with mlxcluster.init() as group:
    if group.backend == "mlx":
        from mlx.core import array
    else:
        from torch import tensor as array

    mine = array([float(group.rank + 1)] * 2)
    print(group, "sum", group.all_reduce(mine).tolist())

    # Any pytree of arrays and numbers will do, and lengths may differ in a gather.
    gathered = group.all_gather({"ids": np.arange(group.rank + 1), "rank": group.rank})
    print("gathered", gathered["ids"].tolist(), "from", gathered["rank"])

    # Communication can go on behind other work.
    handle = group.all_reduce(mine, op="max", async_op=True)
    group.send(mine, (group.rank + 1) % group.size)
    print("from the left", group.recv((group.rank - 1) % group.size).tolist())
    print("max", handle.wait().tolist())

    half = group.split(group.rank % 2)
    print("ranks of my parity", half.all_gather(group.rank))
