"""Faults, hangs and driver upgrades, and the way back from each."""

import os
from pathlib import Path

import pytest

from harness import H100_GRANTABLE, H100_UUID, H100_VISIBLE, GiB, eventually, gpu, machine
from harness.namespaces import with_mount


def generations(host):
    return [device["device_health_generation"] for device in host.devices()]


def await_hang(host):
    """Until the daemon has found that a call about the first GPU hangs."""
    eventually(lambda: (one := host.device())["health"] == "UNKNOWN" and "hangs" in one["cause"])


def test_an_applications_xid_revokes_nothing(h100):
    ids = [h100.grant("10GiB")["id"] for _ in range(3)]
    for xid in (31, 94, 999):
        h100.sim("xid", 0, xid)
    eventually(lambda: len(h100.events("XID")) == 3)
    assert h100.grant_ids() == ids
    assert (h100.device()["health"], generations(h100)) == ("HEALTHY", [1])


def test_a_fatal_xid_revokes_and_lasts_until_a_reset(h100):
    holder = h100.gpu_process("8GiB")
    grant = h100.grant("10GiB", holder=holder)
    watch = h100.api.WatchGrant(grant_id=grant["id"])
    assert not next(watch).grant.HasField("ending")
    h100.sim("xid", 0, 119)
    *_, last = watch
    assert last.grant.ending.reason == last.grant.ending.DEVICE_FAULTED
    assert "Xid 119" in last.grant.ending.message
    h100.await_device(health="FAULTED", granted_bytes=0, orphan_bytes=8 * GiB)

    h100.restart()
    h100.cli("resume", 0)
    assert h100.device()["health"] == "FAULTED"
    assert h100.refusal("1GiB")["reason"] == "DEVICE_UNAVAILABLE"

    holder.die()
    h100.sim("exec", "gpuadmit", "reset", 0)
    assert (h100.device()["health"], generations(h100)) == ("HEALTHY", [2])
    assert h100.ending_of(grant)["reason"] == "DEVICE_FAULTED"
    assert h100.grant(H100_GRANTABLE)["devices"][0]["device_health_generation"] == 2


def test_an_admin_can_clear_a_fault_known_only_from_an_xid(h100):
    h100.sim("xid", 0, 79)
    h100.await_device(health="FAULTED")
    h100.cli("resume", 0, "--clear-fault")
    assert (h100.device()["health"], generations(h100)) == ("HEALTHY", [2])


def test_an_admin_cannot_clear_a_fault_that_the_driver_reports(h100):
    h100.sim("require-reset", 0)
    h100.await_device(health="FAULTED")
    assert "still reports" in h100.cli("resume", 0, "--clear-fault", status=1).stderr
    h100.sim("exec", "gpuadmit", "reset", 0)
    assert (h100.device()["health"], generations(h100)) == ("HEALTHY", [2])


def test_the_xid_lists_can_be_overridden(host):
    host.start("h100", "[health]\nfatal_xids = [31]")
    host.sim("xid", 0, 119)
    eventually(lambda: host.events("XID"))
    assert host.device()["health"] == "HEALTHY"
    host.sim("xid", 0, 31)
    host.await_device(health="FAULTED")


@pytest.mark.parametrize(
    ("action", "health", "grants", "generation"),
    [(1, "FAULTED", 0, 2), (2, "DRAINING", 1, 1), (3, "DRAINING", 1, 1), (4, "DRAINING", 1, 2)],
)
def test_a_recovery_action_lasts_while_the_driver_asks(h100, action, health, grants, generation):
    h100.grant("1GiB")
    h100.sim("recovery-action", 0, action)
    h100.await_device(health=health, device_health_generation=1)
    assert len(h100.grants()) == grants
    h100.sim("recovery-action", 0, 0)
    h100.await_device(health="HEALTHY", device_health_generation=generation)


@pytest.mark.parametrize("restart", [False, True])
def test_a_gpu_off_the_bus_stops_no_other_and_returns_by_itself(host, restart):
    host.start("8xh100")
    uuids = [device["uuid"] for device in host.devices()]
    kept = host.grant("1GiB", "--device", 5)
    host.grant("1GiB", "--device", "2,3", "--gpus", 2)
    host.sim("lose", 3)
    host.await_device(3, health="FAULTED")
    if restart:
        host.restart()
    assert host.grant_ids() == [kept["id"]]
    seven = host.grant("10GiB", "--gpus", 7)
    assert [device["uuid"] for device in seven["devices"]] == uuids[:3] + uuids[4:]
    host.sim("restore", 3)
    eventually(lambda: {device["health"] for device in host.devices()} == {"HEALTHY"})
    found = {device["uuid"]: device["device_health_generation"] for device in host.devices()}
    assert found == dict.fromkeys(uuids, 1) | {uuids[3]: 2}
    assert [(one["device_ordinal"], one["uuid"]) for one in host.devices()] == [*enumerate(uuids)]
    assert host.grant_ids() == [kept["id"], seven["id"]]


def test_a_hung_gpu_stops_no_other_and_no_call(host):
    host.start(machine(gpu(), gpu()))
    kept = host.grant("10GiB", "--device", 0)
    host.sim("hang", 0)
    await_hang(host)
    assert host.grant("10GiB", "--wait", "30s")["devices"][0]["device_ordinal"] == 1
    assert host.refusal("1GiB", "--device", 0)["reason"] == "DEVICE_UNAVAILABLE"
    assert len(host.probes()) <= 4
    host.sim("unhang", 0)
    host.await_device(0, health="HEALTHY", device_health_generation=1)
    assert kept["id"] in host.grant_ids()
    eventually(lambda: len(host.probes()) == 1)


def test_a_crashed_probe_is_replaced_and_changes_nothing(h100):
    grant = h100.grant("10GiB")
    (probe,) = h100.probes()
    os.kill(probe, 9)
    h100.gpu_process("5GiB")
    h100.await_device(health="HEALTHY", foreign_bytes=5 * GiB, device_health_generation=1)
    assert h100.grant_ids() == [grant["id"]]
    assert len(h100.probes()) == 1


def test_only_the_probe_loads_the_driver_and_it_dies_with_the_daemon(h100):
    (probe,) = h100.probes()
    assert "libnvidia-ml" in Path(f"/proc/{probe}/maps").read_text()
    assert "libnvidia-ml" not in Path(f"/proc/{h100.daemon.pid}/maps").read_text()
    assert h100.device()["free_bytes"] >= H100_VISIBLE
    h100.crash()
    reset = ("exec", "nvidia-smi", "--gpu-reset", "-i", H100_UUID)
    eventually(lambda: h100.sim(*reset, status=None).returncode == 0)


@pytest.mark.parametrize("trouble", ["mismatched", "absent", "hung"])
def test_without_a_driver_stored_state_is_served_as_unknown(h100, trouble):
    grant = h100.grant("60GiB")
    (record,) = h100.records()
    h100.sim("driver", trouble)
    h100.restart()
    assert h100.device()["health"] == "UNKNOWN"
    assert h100.json("status")["driver_problem"]
    assert (h100.records(), h100.grant_ids()) == ([record], [grant["id"]])
    assert h100.refusal("1GiB")["reason"] == "DEVICE_UNAVAILABLE"
    h100.sim("driver", "loaded")
    h100.await_device(health="HEALTHY", granted_bytes=60 * GiB, device_health_generation=1)


def test_a_new_driver_version_is_a_new_generation(h100):
    h100.grant("10GiB")
    h100.cli("detach")
    h100.sim("driver", "loaded", "999.1")
    h100.cli("attach")
    assert (h100.grants(), generations(h100)) == ([], [2])
    assert h100.records()[0]["facts"]["driver_version"] == "999.1"


def test_an_energy_counter_that_restarts_under_our_probe_is_a_reset(h100):
    h100.sim("restart-energy", 0)
    h100.await_device(health="HEALTHY", device_health_generation=2)
    assert "energy" in h100.events("GENERATION")[0]["message"]


def test_an_energy_counter_that_restarts_with_nobody_there_is_no_reset(host):
    host.start(machine(gpu(persistence_mode=False)))
    host.stop()
    host.sim("restart-energy", 0)
    assert generations(host.start()) == [1]


def test_a_fatal_xid_is_heard_from_a_gpu_that_hangs(h100):
    h100.grant("10GiB")
    h100.sim("hang", 0)
    await_hang(h100)
    h100.sim("xid", 0, 119)
    h100.await_device(health="FAULTED", granted_bytes=0)
    h100.sim("unhang", 0)
    eventually(lambda: len(h100.probes()) == 1)
    assert h100.device()["health"] == "FAULTED"
    h100.sim("exec", "gpuadmit", "reset", 0)
    assert h100.device()["health"] == "HEALTHY"


def test_the_daemon_serves_even_if_its_first_sample_never_comes(h100):
    grant = h100.grant("10GiB")
    h100.stop()
    h100.sim("hang-samples", 0)
    h100.daemon = h100.spawn(*h100.daemon_command())
    eventually(lambda: any(len(os.listdir(f"/proc/{pid}/task")) > 2 for pid in h100.probes()))
    h100.sim("driver", "mismatched")
    assert h100.json("release", grant["id"])["released"]
    assert h100.records()[0]["backend_health_generation"] == 2


def test_a_sample_that_comes_late_grants_nothing(h100):
    h100.sim("driver", "mismatched")  # so that no new probe can take over
    h100.sim("hang-samples", 0)
    eventually(lambda: "hangs" in h100.log())
    h100.gpu_process("70GiB")
    h100.waiter("60GiB")
    h100.sim("unhang", 0)
    h100.await_device(health="HEALTHY", foreign_bytes=70 * GiB, granted_bytes=0)


def test_a_driver_that_is_slow_to_start_gets_more_time(h100):
    h100.stop()
    h100.sim("init-time", "4500ms")
    assert "nvmlInit" in h100.start().json("status")["driver_problem"]
    h100.await_device(health="HEALTHY")


def test_a_directory_server_that_hangs_stops_nothing(host):
    os.mkfifo(host.folder / "passwd")
    host.start(prefix=with_mount(f"--bind {host.folder}/passwd /etc/passwd"))
    host.gpu_process("5GiB")
    assert host.grant("1GiB")["user"].isdigit()
    host.await_device(health="HEALTHY", foreign_bytes=5 * GiB)


def test_a_gpu_that_hangs_at_a_restart_keeps_its_ordinal(host):
    def ordinals():
        return [(record["device_ordinal"], record["uuid"]) for record in host.records()]

    host.start(machine(gpu(), gpu(), gpu()))
    before = ordinals()
    host.sim("hang", 1)
    host.restart()
    assert ordinals() == before
    host.grant("1GiB", "--device", 2)
    host.sim("unhang", 1)
    eventually(
        lambda: {r["memory_manager_installation"]["status"] for r in host.records()} == {"OWNED"}
    )
    assert ordinals() == before


def test_a_gpu_that_was_taken_out_is_shown_until_its_last_grant_ends(h100):
    grant = h100.grant("1GiB")
    h100.stop()
    h100.start(machine(gpu("t4")))
    assert sorted(device["health"] for device in h100.devices()) == ["HEALTHY", "UNKNOWN"]
    h100.cli("release", grant["id"])
    eventually(lambda: [record["model_name"] for record in h100.records()] == ["Tesla T4"])


def test_an_engine_gets_no_ordinal_while_a_gpu_is_lost(host):
    host.start("8xh100")
    host.sim("lose", 1)
    host.await_device(1, health="FAULTED")
    plan = host.json("run", "--dry-run", "--mem", "8GiB", "--device", 2, "--", "vllm", "serve", "m")
    assert plan["environment"]["CUDA_VISIBLE_DEVICES"] == host.device(2)["uuid"]
