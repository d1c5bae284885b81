"""GPUs in the exclusive-process and prohibited compute modes."""

import pytest

from harness import BIN, GiB, eventually
from harness.commands import granted


def in_mode(host, mode, shown):
    host.sim("compute-mode", 0, mode)
    eventually(lambda: host.records()[0]["facts"]["compute_mode"] == shown)
    host.await_device(health="HEALTHY", device_health_generation=1)
    return host


@pytest.fixture
def exclusive(h100):
    return in_mode(h100, "exclusive", "EXCLUSIVE_PROCESS")


def test_exclusive_mode_has_one_holder_and_the_next_waits_for_it(exclusive):
    first = exclusive.idler()
    grant = exclusive.grant("1GiB", holder=first)
    refusal = exclusive.refusal("1GiB")
    assert (refusal["reason"], refusal["waiting_can_help"]) == ("NO_FREE_ATTEMPT", True)
    assert "exclusive-process" in refusal["message"]
    device = exclusive.device()
    assert (device["available_bytes"], device["free_attempts"]) == (0, 0)
    assert "exclusive-process" in " ".join(exclusive.findings("device"))
    exclusive.cli("resize", grant["id"], "70GiB")
    waiter = exclusive.waiter("1GiB")
    assert "exclusive-process" in waiter.line(waiter.stderr)
    first.die()
    assert granted(waiter)["bytes"] == GiB


def test_exclusive_mode_never_fits_two_contexts(exclusive):
    assert "exclusive-process" in exclusive.refusal("1GiB", "--processes", 2, status=4)["message"]


def test_a_strangers_context_takes_an_exclusive_gpu_and_a_display_does_not(exclusive):
    exclusive.gpu_process("200MiB", listing="display")
    stranger = exclusive.gpu_process("1GiB")
    assert exclusive.refusal("1GiB")["reason"] == "NO_FREE_ATTEMPT"
    exclusive.grant("1GiB", holder=stranger)


def test_mps_shares_an_exclusive_gpu_through_a_client_or_its_server(exclusive):
    client = exclusive.gpu_process("1GiB", listing="mps")
    exclusive.grant("1GiB", holder=client)
    exclusive.grant("1GiB", "--processes", 4)
    client.die()
    assert exclusive.refusal("1GiB", "--processes", 2)["reason"] == "NO_FREE_ATTEMPT"
    server = exclusive.folder / "nvidia-cuda-mps-server"
    server.symlink_to(BIN / "gpuadmit-sim")
    assert exclusive.spawn(server, "use", 0, "30MiB").line().startswith("ok")
    exclusive.grant("1GiB")


def test_a_prohibited_gpu_grants_nothing_and_a_change_of_mode_ends_no_grant(h100):
    ids = [h100.grant("1GiB")["id"] for _ in range(2)]
    in_mode(h100, "prohibited", "PROHIBITED")
    assert "prohibited" in h100.refusal("1GiB", status=4)["message"]
    in_mode(h100, "exclusive", "EXCLUSIVE_PROCESS").restart()
    in_mode(h100, "default", "DEFAULT")
    assert h100.grant_ids() == ids
    h100.grant("1GiB")
