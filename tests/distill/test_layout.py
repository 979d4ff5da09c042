"""Where the teacher lives."""

import itertools
import math
import shlex

import pytest

from mlxcluster.algorithms.layout import NoRoom
from mlxcluster.algorithms.nodes import Node
from mlxcluster.cli.train_arguments import parse_train_arguments
from mlxcluster.errors import InputError


@pytest.fixture
def lay_out(flags):
    """From each node's memory, in units of what both models need together."""

    def layout(memories, more="", unit=None):
        plan = parse_train_arguments(shlex.split(f"{flags} {more}")).plan()
        nodes = [
            Node(f"rank {r}", memory * (unit or both), host=f"host{r}.local")
            for r, memory in enumerate(memories)
        ]
        return plan.layout("float32", lambda _: nodes, None)

    both = layout([math.inf], unit=1).least_bytes[0]
    return layout


def rings(layout):
    return layout.rings, layout.scorer.rings


def test_it_is_beside_the_student_where_both_fit(lay_out):
    layout = lay_out([1.01, 3])
    assert rings(layout) == ([[0], [1]], [[0], [1]])
    assert layout.needs[0].holds == "the whole model, and the teacher"


def test_it_goes_to_the_node_that_has_room_for_it(lay_out):
    layout = lay_out([0.3, 0.99, 0.3])
    assert rings(layout) == ([[0], [2]], [[1]])
    assert layout.needs[1].holds == "the teacher"
    assert layout.layers_of(1) == "teacher 0-2"


def test_it_is_split_while_the_student_stays_whole(lay_out):
    layout = lay_out([0.7, 0.3, 0.7])
    assert rings(layout) == ([[1]], [[0, 2]])
    assert layout.needs[0].holds.startswith("the teacher's embedding and head, layer")


def test_both_are_split_if_neither_can_have_nodes_to_itself(lay_out):
    assert rings(lay_out([0.8, 0.8])) == ([[0, 1]], [[0, 1]])


def test_every_layout_fits_and_has_all_of_both_models(lay_out):
    for memories in itertools.combinations_with_replacement([0.3, 0.7, 1.2], 3):
        if sum(memories) < 1.5:
            continue
        layout = lay_out(memories)
        assert not layout.short
        for model, blocks in ((layout, layout.footprint.whole.blocks), (layout.scorer, range(3))):
            for ring in model.rings:
                assert [i for rank in ring for i in model.holdings[rank].blocks] == list(blocks)


@pytest.mark.parametrize("names", ["0,2", "HOST0,host2.local"])
def test_the_user_names_its_nodes(lay_out, names):
    assert rings(lay_out([2] * 3, f"--teacher-on {names}")) == ([[1]], [[0], [2]])


@pytest.mark.parametrize(
    ("memories", "name", "cause"),
    [
        ([2, 2], "studio", "names studio, which is none of rank 0, rank 1"),
        ([2, 0.4], "1", "On the nodes of --teacher-on: .* with --teacher-quantize"),
        ([0.05, 2], "1", "Without the teacher's nodes: The job does not fit"),
    ],
)
def test_nodes_that_will_not_do_stop_only_a_new_run(lay_out, memories, name, cause):
    layout = lay_out(memories, f"--teacher-on {name}")
    assert "placed by memory" in layout.warnings()[-1]
    with pytest.raises(InputError, match=cause):
        layout.require_named_nodes()


def test_a_teacher_that_fits_nowhere_is_told_to_be_quantized(lay_out):
    with pytest.raises(NoRoom, match="It would with --teacher-quantize 4"):
        lay_out([0.6])
    assert not lay_out([0.6], "--teacher-quantize 4").short
