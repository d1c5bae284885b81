"""Ordinary states of drivers and hosts that must cost no job its memory."""

import os
import sys
from pathlib import Path

import pytest

from harness import H100_GRANTABLE, H100_VISIBLE, GiB, eventually, gpu, machine
from harness.commands import names

WSL = machine(gpu(), driver={"wsl": True})
COUNTED = "[defaults]\ncount_unattributed = true"
# Runs its arguments where pidfd_open fails with the error that the first names.
WITHOUT_PIDFDS = """
import ctypes, errno, os, struct, sys
steps = [(0x20, 0, 0, 0), (0x15, 0, 1, 434), (6, 0, 0, 0x50000 | getattr(errno, sys.argv[1]))]
steps.append((6, 0, 0, 0x7FFF0000))
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
prctl, long = ctypes.CDLL(None).prctl, ctypes.c_long
assert prctl(38, long(1), long(0), long(0), long(0)) == 0
assert prctl(22, long(2), struct.pack("HP", 4, ctypes.addressof(code))) == 0
os.execvp(sys.argv[2], sys.argv[2:])
"""


def test_the_third_version_of_the_process_lists_serves_where_the_second_does_not(host):
    names = [f"nvmlDeviceGet{kind}RunningProcesses_v2" for kind in ("Compute", "MPSCompute")]
    host.start(machine(gpu(), driver={"not_supported": names}))
    host.gpu_process("30GiB")
    host.gpu_process("5GiB", listing="mps")
    assert host.device()["foreign_bytes"] == 35 * GiB


def test_a_list_of_many_processes_is_read_whole(h100):
    for _ in range(70):
        h100.gpu_process("1GiB")
    assert h100.device()["foreign_bytes"] == 70 * GiB


def test_use_that_is_charged_twice_is_named(host):
    host.start(WSL).grant("35GiB")
    host.gpu_process("35GiB")
    message = host.refusal("30GiB")["message"]
    for text in (message, " ".join(host.findings("use"))):
        assert names(text, "35.0 GiB", "WSL2", "count_unattributed")
    assert "35.0 GiB  unknown" in host.cli("status").stdout


def test_unattributed_use_can_count_toward_the_grants(host):
    host.start(WSL, COUNTED).grant("35GiB")
    host.gpu_process("35GiB")
    device = host.device()
    assert device["available_bytes"] == H100_GRANTABLE - 36 * GiB
    assert (device["used_bytes"], device["unattributed_bytes"]) == (35 * GiB, None)
    host.gpu_process("20GiB")
    device = host.device()
    assert 20 * GiB < device["available_bytes"] < device["free_bytes"] - GiB


@pytest.mark.parametrize("at_first", [COUNTED, ""])
def test_use_from_before_the_holders_never_counts_toward_their_grants(host, at_first):
    host.start(WSL, at_first).gpu_process("30GiB")
    host.grant("30GiB")
    for _ in range(2):
        assert 15 * GiB < host.device()["available_bytes"] < H100_VISIBLE - 62 * GiB
        host.configure(config=COUNTED).restart()


def test_gpus_that_all_ask_for_a_reboot_drain_and_keep_their_jobs(host):
    job = host.start("8xh100").spawn("gpuadmit", "run", "--mem", "1GiB", "--gpus", 8, "--", "cat")
    assert job.ask("before") == "before"
    for ordinal in range(8):
        host.sim("recovery-action", ordinal, 2)
    assert [one["health"] for one in host.devices()] == ["DRAINING"] * 8
    assert "reboot" in host.device()["cause"]
    assert (job.ask("after"), len(host.grants())) == ("after", 1)


def test_an_energy_counter_that_dips_is_no_reset(h100):
    grant = h100.grant("1GiB")
    h100.sim("dip-energy", 0, 100_000)
    assert h100.device()["device_health_generation"] == 1
    assert h100.grant_ids() == [grant["id"]]


def test_the_recovery_action_decides_on_xid_109(h100):
    grant = h100.grant("1GiB")
    h100.sim("xid", 0, 109)
    eventually(lambda: h100.events("XID"))
    assert (h100.device()["health"], h100.grant_ids()) == ("HEALTHY", [grant["id"]])
    h100.sim("recovery-action", 0, 1)
    h100.await_device(health="FAULTED")


@pytest.mark.parametrize(
    ("missing", "config", "health"),
    [
        (["nvmlDeviceGetFieldValues"], "", "FAULTED"),
        (["nvmlDeviceGetFieldValues"], "[health]\napplication_xids = [109]", "HEALTHY"),
        (["nvmlDeviceGetFieldValues"], "[health]\nfatal_xids = [79]", "HEALTHY"),
        ([], "[health]\nfatal_xids = [109]", "FAULTED"),
    ],
)
def test_xid_109_without_a_recovery_action_or_in_the_config(host, missing, config, health):
    host.start(machine(gpu(), driver={"not_supported": missing}), config)
    host.sim("xid", 0, 109)
    eventually(lambda: host.events("XID"))
    assert host.device()["health"] == health


def test_clean_page_cache_in_a_gpus_numa_node_counts_as_free(host):
    host.start(machine(gpu(numa_node=1)))
    host.sim("page-cache", 0, "60GiB")
    assert host.device()["available_bytes"] == H100_GRANTABLE
    host.sim("page-cache", 0, "40GiB", "20GiB")
    assert host.device()["free_bytes"] == H100_VISIBLE - 20 * GiB
    host.refusal("60GiB")


@pytest.mark.parametrize(
    ("name", "capability", "parent", "used"),
    [(machine(gpu()), "9.0", "gb10", "hopper"), ("gb10", "12.1", "hopper", "gb10")],
    ids=["discrete", "unified"],
)
def test_terms_that_contradict_the_device_are_used_only_if_named(
    host, name, capability, parent, used
):
    text = f'[hardware]\ncompute_capability = "{capability}"\ninherits = "{parent}"'
    host.write("classes/mine/HARDWARE.toml", text)
    host.start(name, 'class_dir = "classes"')
    assert host.records()[0]["resource_profile"]["class"] == used
    (warning,) = host.json("status")["warnings"]
    assert '"mine"' in warning
    assert warning in host.log()
    assert warning in host.run(*host.daemon_command("--check-config")).stdout
    host.stop()
    host.start(name, 'class_dir = "classes"\n[defaults]\nclass = "mine"')
    assert host.records()[0]["resource_profile"]["class"] == "mine"
    assert host.json("status")["warnings"] == []


@pytest.mark.parametrize("error", ["ENOSYS", "EPERM"])
def test_exits_are_noticed_without_pidfds(host, error):
    host.start(prefix=[sys.executable, "-c", WITHOUT_PIDFDS, error])
    reaped, zombie, living = (host.idler() for _ in range(3))
    grants = [host.grant("1GiB", holder=holder) for holder in (reaped, zombie, living)]
    links = [
        path.readlink() for path in Path(f"/proc/{host.daemon.pid}/fd").iterdir() if path.exists()
    ]
    assert not any("pidfd" in str(link) for link in links)
    reaped.die()
    os.kill(zombie.pid, 9)
    eventually(lambda: host.grant_ids() == [grants[2]["id"]])
    host.cli("detach")
    assert host.probes() == []


def test_a_unified_device_shows_what_the_host_uses(host):
    idle = host.start("gb10").device()["host_bytes"]
    host.sim("host-use", "80GiB")
    host.grant("5GiB", holder=host.gpu_process("4GiB"))
    assert host.device()["host_bytes"] == idle + 80 * GiB
    assert "84.7 GiB     host" in host.cli("status").stdout
    assert "84.7 GiB" in host.refusal("50GiB")["message"]
