"""Keeping the ranks' copies of the training state the same.

They apply identical gradients, but MLX and torch round the update differently.
"""

from dataclasses import replace

from mlxcluster.arrays import Arrays
from mlxcluster.collectives import Group
from mlxcluster.errors import Mismatch
from mlxcluster.optim import State, global_norm

CHECK_STEPS = 50
MAX_DRIFT = 1e-4


def adopt_leader(state: State, group: Group) -> State:
    if group.size == 1:
        return state
    params, moments = group.broadcast((state.params, state.moments))
    return replace(state, params=params, moments=moments)


def realign(state: State, group: Group, xp: Arrays) -> tuple[State, list[float]]:
    """The leader's state, and how far each rank's weights were from it, relative to its norm."""
    leader = adopt_leader(state, group)
    gap = {name: x - leader.params[name] for name, x in state.params.items()}
    drifts = group.gather_json(global_norm(xp, gap) / (global_norm(xp, leader.params) or 1.0))
    for rank, drift in enumerate(drifts):
        if not drift <= MAX_DRIFT:
            raise Mismatch(
                f"The weights of {group.name(rank)} have drifted {drift:.1e} from the leader's"
                f"{group.moment}, above the {MAX_DRIFT:.0e} that rounding explains. "
                "Resume without that rank, or on another device."
            )
    return leader, drifts
