"""scripts/quickstart, on a host without a GPU and on one whose driver is the stand-in."""

import re
import signal

import pytest

from harness import H100_UUID, ROOT, eventually, gpu, machine
from harness.commands import names
from harness.processes import pids_with

QUICKSTART = ROOT / "scripts/quickstart"


@pytest.fixture
def env(host):
    """Hides any real GPU. Afterwards, nothing that the script made may be left."""
    scratch = host.folder / "tmp"
    scratch.mkdir()
    yield {"TMPDIR": str(scratch), "CUDA_VISIBLE_DEVICES": ""}
    assert list(scratch.iterdir()) == []
    eventually(lambda: not pids_with(f"TMPDIR={scratch}"))


def test_without_a_gpu_it_simulates_one_and_shows_grants_a_refusal_and_the_status(host, env):
    printed = host.run(QUICKSTART, env=env).stdout
    assert "SIMULATED" in printed
    sizes = re.findall(rf"allocated (\d+) bytes on {H100_UUID}", printed)
    assert [int(size) >> 20 for size in sizes] == [38980, 9745, 58470, 51973, 51973]
    assert 'red stops: "blue" needs the memory' in printed
    assert "refused: 57.1 GiB" in printed
    assert names(printed, "waiting for 57.1 GiB", "1 of 1")

    advice = [line for line in printed.partition("# Done")[2].splitlines() if line[:2] == "  "]
    wait = "until gpuadmit status &>/dev/null; do sleep 0.05; done"
    script = "\n".join([*advice, wait, "gpuadmit status; kill $!; wait"])
    assert "H100" in host.run("bash", "-c", script, env={"HOME": str(host.folder)}).stdout


def test_where_cuda_finds_gpus_it_uses_the_emptiest(host, env):
    small = gpu("t4", nvml_total="4096MiB", cuda_total=3900 << 20)
    host.start(machine(gpu(), small)).gpu_process("78GiB")
    printed = host.sim("exec", QUICKSTART, env=env | {"CUDA_VISIBLE_DEVICES": "0,1"}).stdout
    assert "SIMULATED" not in printed
    assert "--simulate" not in printed
    assert len(re.findall(r"allocated \d+ bytes on GPU-2", printed)) == 4


def test_an_interrupted_quickstart_leaves_nothing_behind(host, env):
    process = host.spawn(QUICKSTART, env=env)
    while not process.stdout.readline().startswith(b"allocated"):
        assert process.poll() is None
    process.send_signal(signal.SIGTERM)
    assert process.finish().returncode == 128 + signal.SIGTERM
