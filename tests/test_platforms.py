"""What differs on Macs, Jetsons and Windows, as far as it can be shown without one."""

import os
import shlex
import subprocess
import sys
from importlib.metadata import version
from types import SimpleNamespace

import pytest
from packaging.requirements import Requirement

from mlxcluster.cli.main import _explain
from mlxcluster.command import Session
from mlxcluster.errors import is_out_of_memory
from tests.support import ROOT, needs_posix
from tests.support.jobs import MLXCLUSTER
from tests.support.ranks import on_ranks

JETPACK_6_1_TORCH = "2.5.0a0+872d972e41.nv24.8"


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ('NVML_SUCCESS == r INTERNAL ASSERT FAILED at "c10/cuda/CUDACachingAllocator.cpp"', True),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", True),
        ("cuDNN error: CUDNN_STATUS_ALLOC_FAILED", True),
        ("Invalid buffer size: 14.58 GB", True),
        ("DefaultCPUAllocator: not enough memory: you tried to allocate 9437184 bytes.", True),
        ("[METAL] Command buffer execution failed: Insufficient Memory", True),
        ("NVML_SUCCESS == DriverAPI::get()->nvmlInit_v2_() INTERNAL ASSERT FAILED", False),
        ("CUDA error: CUBLAS_STATUS_NOT_SUPPORTED", False),
    ],
)
def test_each_platforms_out_of_memory_error_is_known(message, expected):
    assert is_out_of_memory(RuntimeError(message)) == expected


def test_metals_watchdog_is_explained():
    error = RuntimeError("(0000000e:kIOGPUCommandBufferCallbackErrorImpactingInteractivity)")
    assert "Let the display sleep" in _explain(error, None).message


@pytest.mark.parametrize(
    ("fleet", "asked", "expected"),
    [
        (["gpu", "gpu"], "auto", "bf16"),
        (["gpu", "gpu"], "fp32", "fp32"),
        (["gpu", "old gpu"], "auto", "fp32"),
        (["gpu", "cpu with bf16"], "auto", "fp32"),
    ],
)
def test_generate_and_eval_take_bf16_on_gpus(fleet, asked, expected):
    def rank(group):
        session, kind = Session(group, None, None), fleet[group.rank]
        session.xp = SimpleNamespace(as_cpu="cpu" in kind, fast_bfloat16=lambda: "old" not in kind)
        return session.settle_dtype(asked)

    assert on_ranks(2, rank) == [expected] * 2


def site_with_torch(folder, torch_version):
    """A folder for PYTHONPATH, with which the installed torch seems to be of that version."""
    (info := folder / "site/torch-0.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text(f"Name: torch\nVersion: {torch_version}\n")
    return info.parent


def test_a_torch_that_transformers_disables_is_named(jobs, tiny, tmp_path):
    path = os.pathsep.join([str(site_with_torch(tmp_path, JETPACK_6_1_TORCH)), str(ROOT)])
    words = ["generate", str(tiny("llama")), "--prompt=Hi", "--backend=torch"]
    result = jobs.start([*MLXCLUSTER, *words], PYTHONPATH=path).finish()
    result.fails(2, f"{JETPACK_6_1_TORCH} is too old for transformers {version('transformers')}")


@pytest.mark.parametrize(
    ("system", "machine", "kernel", "python", "expected"),
    [
        ("darwin", "arm64", "Darwin Kernel Version 23.6.0: Mon", "3.12", {"mlx", "mlx-lm"}),
        ("darwin", "arm64", "Darwin Kernel Version 22.6.0: Mon", "3.12", {"torch"}),
        ("darwin", "arm64", "Darwin Kernel Version 25.2.0: Mon", "3.10", {"torch"}),
        ("linux", "aarch64", "#1 SMP PREEMPT Tue", "3.12", {"torch"}),
    ],
)
def test_pip_brings_the_backend_that_has_a_wheel(system, machine, kernel, python, expected):
    project = pytest.importorskip("tomllib").loads((ROOT / "pyproject.toml").read_text())["project"]
    there = {"sys_platform": system, "platform_machine": machine}
    there |= {"platform_version": kernel, "python_version": python}
    requirements = map(Requirement, project["dependencies"])
    found = {x.name for x in requirements if x.marker and x.marker.evaluate(there)}
    assert found & {"mlx", "mlx-lm", "torch"} == expected


# An interpreter that claims another version and CPU, and only notes what it is told to install.
PYTHON = """
case "$1 $2" in
"-m venv")
  for venv; do :; done
  mkdir -p "$venv/bin" && touch "$venv/pyvenv.cfg"
  for name in python pip uv; do cp "$0" "$venv/bin/$name"; done
  echo "{name} $*" ;;
"venv -q") echo "uv $*" && for venv; do :; done && "$0" -m venv "$venv" ;;
"-m "* | "install "*) echo "$*" ;;
*) PYTHONPATH={site} exec {real} -S -c "
import platform, sys
sys.version_info, platform.machine = {version}, lambda: '{machine}'
exec(sys.argv[2] if sys.argv[1] == '-c' else sys.stdin.read())" "$@" ;;
esac
"""


@pytest.fixture
def setup_on(tmp_path):
    """Runs setup.sh on a system that has these Pythons, each a version and a CPU."""

    def run(system, release="1.0", *, torch=None, nvidia=False, **pythons):
        programs = dict.fromkeys(
            ["py", "python", *(f"python3.{x}" for x in range(10, 15))], "false"
        )
        programs["uname"] = f'[ "$1" = -r ] && echo {release} || echo {system}'
        programs["sysctl"] = f"echo {int(system == 'Darwin')}"
        programs["nvidia-smi"] = str(nvidia).lower()
        programs["apt-get"] = programs["sudo"] = "false"
        given = {"real": shlex.quote(sys.executable)}
        given["site"] = site_with_torch(tmp_path, torch) if torch else ""
        for name, (minor, machine) in pythons.items():
            text = PYTHON.format(name=name, version=(3, minor), machine=machine, **given)
            programs[name.replace("_", ".")] = text
        (folder := tmp_path / "programs").mkdir()
        for name, text in programs.items():
            (folder / name).write_text(f"#!/bin/sh\n{text}\n")
            (folder / name).chmod(0o755)
        env = {"PATH": f"{folder}:/usr/bin:/bin", "VENV": str(tmp_path / "venv")}
        script = ROOT / "scripts/setup.sh"
        return subprocess.run([script], env=env, capture_output=True, text=True, check=False)

    return run


@needs_posix
class TestSetup:
    @pytest.mark.parametrize("first", [(10, "arm64"), (12, "x86_64")], ids=["3.10", "Rosetta"])
    def test_a_mac_takes_the_python_that_mlx_runs_on(self, setup_on, first):
        assert (
            "python3_12 -m venv"
            in setup_on("Darwin", python3=first, python3_12=(12, "arm64")).stdout
        )

    def test_a_mac_without_one_fetches_it_and_says_if_mlx_is_missing(self, setup_on):
        out = setup_on("Darwin", python3=(12, "x86_64")).stdout
        assert "uv venv -q --seed --python cpython-3.12-macos-aarch64-none" in out
        assert "MLX needs macOS 14" in out

    @pytest.mark.parametrize(
        ("torch", "is_reused"), [("2.5.1", False), ("2.6.0a0+nv", False), ("2.10.0", True)]
    )
    def test_the_systems_torch_is_reused_unless_it_is_too_old(self, setup_on, torch, is_reused):
        result = setup_on("Linux", torch=torch, python3=(10, "x86_64"))
        assert "python3 -m venv" in result.stdout
        assert ("--system-site-packages" in result.stdout) == is_reused

    def test_a_jetson_is_not_given_a_torch_for_its_cpu(self, setup_on):
        result = setup_on("Linux", "5.15-tegra", torch=JETPACK_6_1_TORCH, python3=(10, "aarch64"))
        assert result.returncode == 2
        assert "for your JetPack" in result.stderr

    @pytest.mark.parametrize("nvidia", [True, False])
    def test_windows_gets_a_cuda_build_for_an_nvidia_card(self, setup_on, nvidia):
        result = setup_on("MINGW64_NT-10.0-26100", nvidia=nvidia, python3=(12, "AMD64"))
        assert result.returncode == 0
        assert ("--torch-backend auto torch" in result.stdout) == nvidia
