"""Keeping the ranks' copies of the training state the same.

They apply identical gradients, but MLX and torch round the update differently.
"""

import hashlib
from collections.abc import Sequence

from mlxcluster.arrays import Arrays, pytree
from mlxcluster.collectives import Group
from mlxcluster.errors import Mismatch
from mlxcluster.optim import State, global_norm

CHECK_STEPS = 50
MAX_DRIFT = 1e-4


def realign(state: State, names: Sequence[str], group: Group, xp: Arrays) -> list[float]:
    """Adopt the leader's values of these tensors, and return each rank's relative drift.

    This changes the state, a part at a time. The last committed one is in memory too, and a third
    would be the step's peak.
    """
    mine = {name: state.params[name] for name in names}
    moments = {kind: {name: of[name] for name in names} for kind, of in state.moments.items()}
    # Ranks on one backend stay bit-identical, so equal hashes spare the broadcast.
    if group.size == 1 or len(set(group.gather_json(_digest(xp, (mine, moments))))) == 1:
        return [0.0] * group.size
    params = group.broadcast(mine)
    gap = global_norm(xp, {name: x - params[name] for name, x in mine.items()})
    drifts = group.gather_json(gap / (global_norm(xp, params) or 1.0))
    for rank, drift in enumerate(drifts):
        if not drift <= MAX_DRIFT:
            raise Mismatch(
                f"The weights of {group.name(rank)} have drifted {drift:.1e} from the leader's"
                f"{group.moment}, above the {MAX_DRIFT:.0e} that rounding explains. "
                "Resume without that rank, or on another device."
            )
    state.params.update(params)
    del mine
    for kind, of in state.moments.items():
        of.update(group.broadcast(moments.pop(kind)))
    return drifts


def _digest(xp: Arrays, arrays: object) -> str:
    digest = hashlib.sha256()
    for x in pytree.flatten(arrays).values():
        digest.update(xp.to_host(x).tobytes())
    return digest.hexdigest()
