"""The PyTorch examples of docs/recipes.md, with PyTorch itself."""

import pytest

from harness import H100_UUID, ROOT
from harness.recipes import examples

TRAINING = """
weight = torch.zeros(1, requires_grad=True)
for _ in range(50):
    (weight - 3).square().backward()
    weight.data -= 0.2 * weight.grad
    weight.grad = None
print(round(weight.item(), 3), fraction, os.environ["CUDA_VISIBLE_DEVICES"])
"""


@pytest.fixture(autouse=True)
def pytorch(host, install):
    install("pytorch", "pytorch-cpu", "grpcio", "protobuf")
    host.env["PYTHONPATH"] = str(ROOT / "client/python/src")


def output_of(host, *command):
    # The first import of PyTorch compiles its modules.
    done = host.spawn(*command, cwd=host.folder).finish(180)
    assert done.returncode == 0, done.stderr
    return done


def test_a_script_trains_inside_a_grant(h100, offline):
    h100.write("train.py", examples()["PyTorch", "python"][1] + TRAINING)
    done = output_of(h100, *offline, "sh", "-c", examples()["PyTorch", "sh"][0])
    assert done.stdout == f"3.0 0.2525 {H100_UUID}\n"


def test_a_script_takes_a_grant_with_the_python_package(h100, offline):
    done = output_of(h100, *offline, "python", "-c", examples()["PyTorch", "python"][0])
    assert done.stdout == "1000.0\n"
    assert "PyTorch sees no CUDA device" in done.stderr
    assert len(h100.events("GRANTED")) == 1


WORKERS = """
import os, torch
from torch.utils.data import DataLoader
fraction = os.environ["GPUADMIT_FRACTION"]
assert "libgpuadmit-limit" in open("/proc/self/maps").read() and not torch.cuda.is_available()
for start in ("fork", "spawn"):
    assert sum(DataLoader(range(9), num_workers=2, multiprocessing_context=start)).item() == 36
"""


def test_a_script_with_workers_trains_undisturbed_with_the_limit_loaded(h100, offline):
    command = ["gpuadmit", "run", "--enforce", "--mem", "20GiB", "--", "python", "-Wignore", "-c"]
    done = output_of(h100, *offline, *command, WORKERS + TRAINING)
    assert (done.stdout, done.stderr) == (f"3.0 1 {H100_UUID}\n", "")
