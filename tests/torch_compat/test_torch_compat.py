import sys

import pytest
import torch

import torch_compat as dist
from tests.support import ROOT, needs_mlx, needs_posix
from tests.support.jobs import TOKEN, finish, free_port, said
from tests.support.matrices import long_matrix

LEFT_TO_THE_OLDER_TORCH = [long_matrix] if sys.version_info >= (3, 11) else []
LAUNCH = """
import torch, torch_compat as dist

def main():
    global group
    group = dist.init_process_group()
    say([dist.get_rank(), dist.get_world_size(), dist.all_reduce(torch.ones(1)).item()])
    assert group.rank != int(sys.argv[3]), "a bad row"
    dist.barrier()

if __name__ == "__main__":
    dist.launch(main, num_nodes=int(sys.argv[1]), num_gpus=int(sys.argv[2]))
    print("after launch")
"""


@needs_posix
@pytest.mark.parametrize(
    ("transport", "size"), [("socket", 3), pytest.param("torch", 2, marks=LEFT_TO_THE_OLDER_TORCH)]
)
def test_the_wrapper_gives_the_weights_that_ddp_gives(jobs, transport, size):
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={size}"]
    command = [
        *torchrun,
        f"--master-port={free_port()}",
        ROOT / "tests/torch_compat/against_ddp.py",
    ]
    loopback = "lo" if sys.platform == "linux" else "lo0"
    job = jobs.start(command, MLXCLUSTER_TRANSPORT=transport, GLOO_SOCKET_IFNAME=loopback)
    assert job.finish().ok().out.count(f"equal by {transport}") == size


def test_all_of_it_is_harmless_alone():
    called, x = [], torch.ones(2)
    assert (dist.get_rank(), dist.get_world_size()) == (0, 1)
    dist.launch(lambda: called.append(dist.all_reduce(x, op="avg")), 1, 1)
    dist.barrier()
    model = dist.DistributedWrapper(torch.nn.Linear(2, 1), "cpu", sync_bn=True)
    with model.no_sync():
        model(x).backward()
    model.sync_gradients()
    dist.destroy_process_group()
    dist.destroy_process_group()
    assert called[0] is x
    assert model.module.weight.grad.tolist() == [[1, 1]]
    assert sorted(dist.DistributedSampler(range(5))) == list(range(5))


def test_launch_starts_ranks_and_shows_the_one_traceback(jobs):
    script = jobs.script(LAUNCH, init="")
    result = jobs.start([sys.executable, script, 1, 2, -1]).finish()
    assert said(result) == [[0, 2, 2], [1, 2, 2]]
    assert result.out.count("after launch") == 1
    result = jobs.start([sys.executable, script, 1, 2, 1]).finish()
    assert result.code == 1
    assert "rank 1 (" in result.err
    assert result.err.endswith("AssertionError: a bad row\n")


def test_launch_on_two_nodes(jobs):
    command = [sys.executable, jobs.script(LAUNCH, init=""), 2, 1, -1]
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "MLXCLUSTER_TOKEN": TOKEN}
    nodes = [jobs.start(command, NODE_RANK=node, **env) for node in range(2)]
    assert said(*finish(nodes)) == [[0, 2, 2], [1, 2, 2]]


@needs_mlx
def test_an_mlx_rank_that_only_averages_can_share_a_job_with_a_wrapper(jobs):
    body = """
        if group.backend == "mlx":
            import mlx.core as mx
            grads = {"weight": mx.array([[1.0, 2]]), "bias": mx.array([5.0])}
            grads = group.average_gradients(grads)
        else:
            import torch, torch_compat
            model = torch_compat.DistributedWrapper(torch.nn.Linear(2, 1))
            model(torch.tensor([3.0, 6])).backward()
            model.sync_gradients()
            grads = {name: p.grad for name, p in model.module.named_parameters()}
        say({name: x.tolist() for name, x in grads.items()})
    """
    result = jobs.run(body, "--local mlx,torch --device cpu")
    assert said(result) == [{"weight": [[2, 4]], "bias": [3]}] * 2
    assert "group.broadcast(" in result.err


def test_only_the_communicator_needs_torch_distributed():
    paths = [*ROOT.glob("torch_compat/**/*.py"), *ROOT.glob("mlxcluster/**/*.py")]
    imports = (
        "import torch.distributed",
        "from torch.distributed",
        "from torch import distributed",
    )
    users = [path for path in paths if any(map(path.read_text("utf-8").count, imports))]
    assert users == [ROOT / "mlxcluster/backends/torch/communicator.py"]
