"""A rank is given other layers."""

import weakref

import pytest

from mlxcluster import cancel
from mlxcluster.arrays import load_backend
from mlxcluster.collectives import Group
from mlxcluster.errors import PeerLost
from tests.grpo.parts import loaded, plan_of
from tests.support.ranks import on_ranks


def test_a_loss_while_layers_load_leaves_a_rank_that_can_save_and_load_again(built, tmp_path):
    plan, xp = plan_of(built("dense"), parallel="pipeline"), load_backend("torch", "cpu")
    workload = on_ranks(2, lambda group: loaded(plan, xp, group), backends=["torch"] * 2)[0]
    whole, old = loaded(plan, xp), weakref.ref(workload._model.predictor.stage.model.library)

    def lose():
        raise PeerLost(1, "Another is lost.")

    with pytest.raises(PeerLost), cancel.by(lose):
        workload.load(whole._replica.layout, Group())
    assert old() is None
    workload.save(whole.initial(), tmp_path)
    assert (tmp_path / "adapters").exists()
    workload.load(whole._replica.layout, Group())
    params = dict(whole.initial_params)
    assert workload.score(params, [0]) == whole.score(params, [0])
