"""Which ranks get which layers."""

import itertools
import math
from dataclasses import replace

import pytest

from mlxcluster.algorithms.auto import lay_out_segments
from mlxcluster.algorithms.layout import NoRoom
from mlxcluster.algorithms.nodes import Node
from mlxcluster.algorithms.rings import lay_out_model
from mlxcluster.algorithms.settings import ParallelSettings
from mlxcluster.lm import ModelSettings, find_model
from mlxcluster.lm.footprint import Demand
from mlxcluster.models.language import built_in

GIGAFLOPS, WI_FI, CABLE = 1e9, 1e3, 1e9


@pytest.fixture
def lay_out(built):
    """From each node's memory, in units of what the whole model needs."""
    sizes = {"prompts": 8, "rows": 8, "prompt_tokens": 4, "row_tokens": 4, "micro_batch": 8}
    demand = Demand(
        source=find_model(str(built("heavy"))), tuning=ModelSettings(lora_rank=1), **sizes
    )
    alone = lay_out_model(demand, ParallelSettings(), "float32", lambda _: [Node("", math.inf)])

    def layout(memories, speeds=None, slow_link=None, parallel="auto", grad_accum=None, **changes):
        ranks, speeds = range(len(memories)), speeds or [1] * len(memories)
        nodes = [
            Node(f"rank {r}", memories[r] * alone.least_bytes[0], speeds[r] * GIGAFLOPS)._replace(
                links=[1e12 if r == x else WI_FI if slow_link in (r, x) else CABLE for x in ranks]
            )
            for r in ranks
        ]
        settings = ParallelSettings(parallel=parallel, grad_accum=grad_accum)
        return lay_out_model(replace(demand, **changes), settings, "float32", lambda _: nodes)

    return layout


def depths(layout):
    return [len(holding.blocks) for holding in layout.holdings]


def test_a_model_that_fits_everywhere_is_not_split(lay_out):
    layout = lay_out([1.01, 5, 1.01], speeds=[1, 9, 1])
    assert (layout.settings.parallel, depths(layout), layout.is_split) == ("dp", [6] * 3, False)


def test_layers_go_by_speed_as_far_as_memory_allows(lay_out):
    assert depths(lay_out([0.9, 0.9], speeds=[1, 2])) == [2, 4]
    assert depths(lay_out([0.9, 0.45], speeds=[1, 2])) == [4, 2]


def test_large_and_small_nodes_are_paired_into_pipelines(lay_out):
    assert lay_out([0.8, 0.8, 0.6, 0.6]).rings == [[0, 2], [1, 3]]
    assert len(lay_out([0.8, 0.8, 0.6, 0.6], parallel="pipeline").rings) == 1


def test_all_weights_are_trained_in_one_copy(lay_out):
    assert len(lay_out([7] * 4, tuning=ModelSettings(lora_rank=0)).rings) == 1


def test_a_node_that_would_slow_its_pipeline_is_a_spare(lay_out):
    assert depths(lay_out([0.7] * 3, speeds=[1, 0.01, 1])) == [3, 0, 3]
    assert depths(lay_out([0.7] * 3, slow_link=1)) == [3, 0, 3]
    assert depths(lay_out([0.45] * 3, slow_link=1)) == [2, 2, 2]


def test_a_pipeline_leaves_out_a_rank_that_has_no_room_for_a_layer(lay_out):
    assert depths(lay_out([0.7, 0.15, 0.7], parallel="pipeline")) == [3, 0, 3]


def test_every_layer_is_held_once_in_each_copy_and_fits(lay_out):
    for memories in itertools.product([0.25, 0.5, 1.2], repeat=3):
        if sum(memories) > 1.4:
            layout = lay_out(memories)
            for ring in layout.rings:
                held = [layout.holdings[rank] for rank in ring]
                assert [block for x in held for block in x.blocks] == list(range(6))
                assert [x.ends for x in held] == [True] + [False] * (len(ring) - 1)
            pairs = zip(layout.needs, layout.nodes, strict=True)
            assert all(need.memory_bytes <= node.memory_bytes for need, node in pairs)


def test_what_is_offered_when_nothing_fits_does_fit(lay_out, built):
    with pytest.raises(NoRoom, match=r"does not fit, by .*--quantize 8.*1 more node like rank 0"):
        lay_out([0.45, 0.45])
    with pytest.raises(NoRoom, match=r"MB\. It would with --dtype bf16.*--parallel dp tries"):
        lay_out([0.45, 0.45], fixed=("--quantize",))
    assert lay_out([0.45] * 3).is_split
    assert lay_out([0.45] * 2, source=replace(find_model(str(built("heavy"))), quantize=8))


def test_a_model_of_segments_takes_the_cheapest_way_that_fits():
    model = built_in("gpt2-tiny", 8, 0).model

    def lay_out(memory, parallel="auto"):
        nodes = [Node(f"rank {rank}", memory, GIGAFLOPS) for rank in range(3)]
        return lay_out_segments(
            model, ParallelSettings(parallel=parallel), 6, "float32", lambda _: nodes
        )

    whole = lay_out(math.inf).least_bytes[0]
    assert lay_out(whole).settings.parallel == "dp"
    assert lay_out(0.8 * whole).settings.strategy == "fsdp stage 1"
    assert lay_out(0.8 * whole, "dp").warnings()
    with pytest.raises(NoRoom, match="does not fit"):
        lay_out(0.1 * whole)


def test_a_pipeline_that_grad_accum_leaves_idle_loses_to_one_rank(lay_out):
    assert lay_out([2, 0.8]).rings == [[0, 1]]
    assert lay_out([2, 0.8], grad_accum=1).rings == [[0]]
