"""Drains, detachment and `gpuadmit reset`."""

import shutil

import pytest

from harness import eventually


@pytest.fixture
def eight(host):
    return host.start("8xh100")


def states(host):
    return [(device["health"], device["device_health_generation"]) for device in host.devices()]


def only_third_was_reset():
    return [("HEALTHY", 2 if ordinal == 2 else 1) for ordinal in range(8)]


def start_reset(host, *words):
    return host.spawn("gpuadmit-sim", "exec", "gpuadmit", "reset", *words)


def scripted_smi(host, script):
    """An nvidia-smi that notes its arguments in `calls`, and runs `script` in its folder."""
    path = host.write("smi/scripted", f'#!/bin/sh\ncd "${{0%/*}}"\necho "$*" >>calls\n{script}\n')
    path.chmod(0o755)
    return path


def slow_smi(host):
    """An nvidia-smi that says when it starts, and goes on once its folder has a file `go`."""
    wait = "touch started; until [ -e go ]; do sleep 0.02; done"
    return scripted_smi(host, f'{wait}; exec nvidia-smi "$@"')


def test_a_drain_keeps_grants_and_outlasts_a_restart(h100):
    grant = h100.grant("10GiB")
    h100.cli("drain", 0)
    h100.restart()
    assert (states(h100), h100.grant_ids()) == ([("DRAINING", 1)], [grant["id"]])
    assert h100.refusal("1GiB")["reason"] == "DEVICE_UNAVAILABLE"
    waiter = h100.waiter("1GiB")
    h100.cli("resume", 0)
    assert waiter.finish().returncode == 0


def test_a_reset_touches_one_gpu_and_the_api_answers_throughout(eight):
    kept = eight.grant("10GiB", "--device", 5, holder=eight.gpu_process("5GiB", gpu=5))
    smi = slow_smi(eight)
    reset = start_reset(eight, 2, "--nvidia-smi", smi)
    eventually(smi.with_name("started").exists)
    assert eight.json("status")["detached"]
    assert (len(eight.records()), eight.grant_ids()) == (8, [kept["id"]])
    smi.with_name("go").touch()
    done = reset.finish()
    assert done.returncode == 0, done
    assert "generation 2" in done.stdout
    assert (states(eight), eight.grant_ids()) == (only_third_was_reset(), [kept["id"]])
    assert [record["device_health_generation"] for record in eight.records(2, "--all")] == [1, 2]


def test_a_reset_by_hand_goes_between_detach_and_attach(eight):
    kept = eight.grant("10GiB", "--device", 5)
    by_hand = ("exec", "nvidia-smi", "--gpu-reset", "-i", eight.device(2)["uuid"])
    assert eight.sim(*by_hand, status=None).returncode != 0
    eight.cli("detach")
    eight.restart()
    assert states(eight) == [("UNKNOWN", 1)] * 8
    eight.sim(*by_hand)
    eight.cli("attach", "--was-reset", 2)
    assert (states(eight), eight.grant_ids()) == (only_third_was_reset(), [kept["id"]])


def test_a_reset_waits_for_grants_and_processes_and_shows_them(h100):
    grant = h100.grant("10GiB", "--label", "lingering")
    stranger = h100.gpu_process("1GiB")
    refused = start_reset(h100, 0, "--wait", "100ms").finish()
    assert refused.returncode == 3
    assert "lingering" in refused.stderr
    assert f"pid {stranger.pid}" in refused.stderr
    assert states(h100) == [("HEALTHY", 1)]

    reset = start_reset(h100, 0)
    h100.await_device(health="DRAINING")
    h100.cli("release", grant["id"])
    stranger.die()
    assert reset.finish().returncode == 0
    assert states(h100) == [("HEALTHY", 2)]


def test_a_refused_reset_names_what_has_the_gpu_open(h100):
    smi = slow_smi(h100)
    reset = start_reset(h100, 0, "--nvidia-smi", smi)
    eventually(smi.with_name("started").exists)
    latecomer = h100.gpu_process("1GiB")
    smi.with_name("go").touch()
    done = reset.finish()
    assert done.returncode == 1
    assert f"pid {latecomer.pid}" in done.stderr
    assert states(h100) == [("HEALTHY", 1)]


def test_a_failed_reset_changes_no_generation_and_no_fault(h100):
    h100.sim("xid", 0, 119)
    h100.await_device(health="FAULTED")
    h100.sim("fail-resets", 0)
    assert start_reset(h100, 0).finish().returncode == 1
    assert states(h100) == [("FAULTED", 1)]
    assert not h100.json("status")["detached"]


@pytest.mark.parametrize("daemon_is_down", [False, True])
def test_the_daemon_attaches_again_if_the_client_dies_halfway(h100, daemon_is_down):
    smi = slow_smi(h100)
    reset = start_reset(h100, 0, "--nvidia-smi", smi)
    eventually(smi.with_name("started").exists)
    if daemon_is_down:
        h100.crash()
    reset.end()
    if daemon_is_down:
        h100.start()
    h100.await_device(health="HEALTHY", device_health_generation=1)


def test_a_reset_leaves_an_admins_drain_in_place(h100):
    h100.cli("drain", 0)
    assert start_reset(h100, 0).finish().returncode == 0
    assert states(h100) == [("DRAINING", 2)]


def test_persistence_mode_is_off_for_as_long_as_the_reset_needs(h100):
    smi = scripted_smi(
        h100, "case $1 in -pm) echo $2 >mode;; *) grep -qs 0 mode || exit 255;; esac"
    )
    daemon = smi.with_name("nvidia-persistenced")
    daemon.symlink_to(shutil.which("sh"))
    holder = h100.spawn(daemon)
    holder.ask(f"exec 3<{h100.socket}.sim/nvidia0; echo")
    h100.cli("reset", 0, "--nvidia-smi", smi)
    calls = [line.split(" -i ")[0] for line in smi.with_name("calls").read_text().splitlines()]
    assert calls == ["--gpu-reset", "-pm 0", "--gpu-reset", "-pm 1"]
    assert states(h100) == [("HEALTHY", 2)]


def test_a_gpu_that_cannot_be_found_by_uuid_is_reset_by_address(h100):
    smi = scripted_smi(h100, '[ "$3" = 0000:1b:00.0 ] || exit 15')
    h100.cli("reset", 0, "--nvidia-smi", smi)
    assert states(h100) == [("HEALTHY", 2)]
