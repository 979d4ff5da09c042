"""A synchronous parameter server (Li et al., 2014): rank 0 alone holds the optimizer.

Each rank, the server included, takes a share of the batch. The server waits for all their
gradients, updates, and sends out the new weights, in the compute dtype. It takes in n-1 gradients
a step, so its link is the limit; in return the others need no memory for the optimizer.
"""

from dataclasses import replace

from mlxcluster.algorithms.algorithm import Algorithm, Share
from mlxcluster.algorithms.objective import Update, added
from mlxcluster.algorithms.placement import TensorPlacement
from mlxcluster.arrays import Params
from mlxcluster.optim import State

SERVER = 0


class ParameterServer(Algorithm):
    def placement(self, name: str) -> TensorPlacement:
        return SERVER

    def step(self, state: State, share: Share, lr: float) -> tuple[State, Update]:
        group, mine = self.group, self.gradient_sums(self.weights(state), share)
        grads: Params = {}
        if group.rank == SERVER:
            grads = mine.grads
            for worker in range(1, group.size):
                grads = added(grads, group.recv(worker, tag="gradient"))
                self.xp.eval(grads)
        else:
            group.send(mine.grads, SERVER, tag="gradient")
        state, update = self.update(state, grads, mine, lr)
        return self.publish(state), update

    def publish(self, state: State) -> State:
        group = self.group
        if group.rank != SERVER:
            return replace(state, copies=group.recv(SERVER, tag="weights"))
        if group.size > 1:
            weights = {n: self.xp.astype(x, self.setup.dtype) for n, x in state.params.items()}
            group.multicast(weights, range(1, group.size), tag="weights")
        return state
