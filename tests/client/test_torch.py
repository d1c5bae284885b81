"""limit_torch(), against a stand-in for PyTorch."""

import os
import sys
from types import SimpleNamespace

import pytest

import gpuadmit
from harness import ROOT, GiB, gpu, machine
from harness.commands import names
from harness.limit import needs_plain_build
from harness.machines import instance_uuid
from harness.torch_stand_in import Cuda

RTX = "GPU-409021e8-3db4-4cd6-a318-1e279939e6d8"
A100 = "GPU-a10051e0-d1ac-4230-8a85-f5ff62cc57a2"
T4 = "GPU-74b2eb0c-4471-4c7a-8a5b-cf2ac3a72708"


@pytest.fixture
def cuda(host, monkeypatch):
    """The workstation, whose GPUs CUDA does not number in PCI order."""
    monkeypatch.setenv("GPUADMIT_SOCKET", str(host.start("workstation").socket))
    # Set first, so that what limit_torch() sets is undone.
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    cuda = Cuda({RTX: 25250627584, A100: 85094825984, T4: 15642329088})
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=cuda))
    return cuda


def about(count):
    return pytest.approx(count - 0.5, abs=0.5)


def test_the_granted_gpu_becomes_the_only_one_and_is_capped(cuda):
    with gpuadmit.acquire("40GiB") as grant:
        grant.limit_torch()
    assert os.environ["CUDA_VISIBLE_DEVICES"] == cuda.current == A100
    assert cuda.caps == {A100: about(40 * GiB)}


def test_each_gpu_is_capped_by_its_own_total_and_again_after_a_resize(cuda):
    with gpuadmit.acquire("10GiB", gpu_count=2) as grant:
        grant.limit_torch()
        assert cuda.caps == {A100: about(10 * GiB), RTX: about(10 * GiB)}
        grant.resize("20GiB")
        with pytest.raises(gpuadmit.Refused):
            grant.resize("30GiB")
        assert cuda.caps == {A100: about(20 * GiB), RTX: about(20 * GiB)}


@pytest.mark.parametrize("earlier", ["is_available", "init"])
def test_once_cuda_has_numbered_its_gpus_the_uuid_finds_the_right_one(cuda, earlier):
    getattr(cuda, earlier)()
    with gpuadmit.acquire("40GiB") as grant:
        grant.limit_torch()
    assert (cuda.current, cuda.caps) == (A100, {A100: about(40 * GiB)})


def test_a_gpu_that_cuda_can_no_longer_see_is_an_error(cuda):
    with gpuadmit.acquire("1GiB", devices=T4) as first:
        first.limit_torch()
    with gpuadmit.acquire("1GiB") as second:
        assert second.devices[0].uuid == T4
    with (
        gpuadmit.acquire("1GiB", devices=RTX) as third,
        pytest.raises(gpuadmit.FailedPrecondition, match=f"GPU 1 .{RTX}"),
    ):
        third.limit_torch()


def test_a_pytorch_without_uuids_is_an_error_rather_than_a_guess(cuda):
    cuda.get_device_properties = lambda index: SimpleNamespace(total_memory=GiB)
    with gpuadmit.acquire("1GiB") as grant, pytest.raises(gpuadmit.Error, match="too old"):
        grant.limit_torch()


def test_a_pytorch_without_cuda_gets_a_warning(cuda):
    cuda.totals = {}
    with gpuadmit.acquire("1GiB") as grant, pytest.warns(match="nothing to limit") as warned:
        grant.limit_torch()
    assert (warned[0].filename, cuda.caps) == (__file__, {})


ON_AN_INSTANCE = """
import ctypes, sys, types, gpuadmit
from harness.torch_stand_in import Cuda
cuda = Cuda({sys.argv[1]: 9 << 30})
cuda.init = lambda: (Cuda.init(cuda), ctypes.CDLL("libcuda.so.1").cuInit(0))
sys.modules["torch"] = types.SimpleNamespace(cuda=cuda)
if sys.argv[2] == "early":
    cuda.init()
gpuadmit.acquire("4GiB", devices=sys.argv[1]).limit_torch()
print(cuda.current)
"""


@needs_plain_build
def test_the_driver_tells_which_mig_instance_pytorch_has(host):
    second = instance_uuid(0, 1)
    host.start(machine(gpu(instances=["1g.10gb"] * 2)))
    command = ("exec", sys.executable, "-c", ON_AN_INSTANCE, second)
    env = {"PYTHONPATH": os.pathsep.join([str(ROOT / "tests"), *sys.path])}
    assert host.sim(*command, "late", env=env).stdout == f"{second}\n"
    error = host.sim(*command, "early", env=env, status=1).stderr.splitlines()[-1]
    assert names(error, "FailedPrecondition", second)
