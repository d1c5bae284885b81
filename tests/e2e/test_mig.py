"""MIG instances as devices: their records, accounts, health and changing layouts."""

import pytest

from harness import GiB, MiB, eventually, gpu, machine
from harness.commands import dry_run, names
from harness.limit import OUT_OF_MEMORY, Job, needs_plain_build
from harness.machines import instance_uuid

LARGE, SMALL, THIRD = (instance_uuid(0, slot) for slot in range(3))


@pytest.fixture
def mig(host):
    """GPU 0 is divided into devices 1, of 40 GB, and 2, of 10 GB."""
    return host.start(machine(gpu(instances=["3g.40gb", "1g.10gb"])))


def states(host):
    return [(one["health"], one["device_health_generation"]) for one in host.devices()]


def await_instances(host, *uuids):
    def granting():
        return {one["uuid"] for one in host.devices() if one["mig_parent"] and not one["cause"]}

    eventually(lambda: granting() == set(uuids) and len(host.devices()) == len(uuids) + 1)


def test_each_gpu_instance_has_a_whole_record_and_its_parent_grants_nothing(host):
    whole, second, third, *instances = host.start("mig").records()
    assert [one["device_ordinal"] for one in host.records()] == list(range(13))
    assert whole["memory_manager_installation"]["status"] == "OWNED"
    for parent in (second, third):
        assert parent["resource_profile"]["grantable_bytes"] == 0
        assert "MIG" in parent["memory_manager_installation"]["cause"]
    assert [one["facts"]["mig_instance"]["parent"] for one in instances] == (
        [second["uuid"]] * 3 + [third["uuid"]] * 7
    )
    sizes = [one["physical_total_bytes"] // MiB for one in instances[:3]]
    assert sizes == [40320, 20096, 9984]
    small = instances[2]
    assert len(small) == 18
    assert None not in small.values()
    assert small["uuid"].startswith("MIG-")
    assert small["model_name"] == "NVIDIA H100 80GB HBM3 MIG 1g.10gb"
    assert small["memory_manager_installation"]["status"] == "OWNED"
    facts = [small["facts"][key] for key in ("compute_capability", "sm_count", "compute_mode")]
    assert facts == ["9.0", 16, "DEFAULT"]
    assert small["facts"]["mig_instance"]["access_file"] == "/dev/nvidia-caps/nvidia-cap183"
    limit = (9984 - 500) * MiB
    assert small["resource_profile"]["grantable_bytes"] == limit - GiB - limit // 1000 * 16
    assert "7 instances" in host.cli("status").stdout
    assert host.records(third["facts"]["pci_address"]) == [third]


def test_each_instance_has_its_own_account(mig):
    before = [one["available_bytes"] for one in mig.devices()]
    mig.gpu_process("3GiB", SMALL)
    mig.grant("20GiB", holder=mig.gpu_process("8GiB", LARGE))
    parent, large, small = mig.devices()
    assert (parent["uses"], parent["available_bytes"]) == ([], 0)
    assert (large["used_bytes"], large["foreign_bytes"]) == (8 * GiB, 0)
    assert large["available_bytes"] == before[1] - 21 * GiB
    assert small["available_bytes"] == before[2] - 3 * GiB


def test_compute_instances_share_one_device(host):
    host.start(machine(gpu(instances=["2g.20gb/2"])))
    host.gpu_process("5GiB", instance_uuid(0, 1))
    _, shared = host.devices()
    assert (shared["uuid"], shared["foreign_bytes"]) == (instance_uuid(0, 0), 5 * GiB)


def test_workers_fill_an_instance_under_run_and_get_every_byte(mig):
    script = "echo $CUDA_VISIBLE_DEVICES; sleep infinity | cuda-worker $GPUADMIT_BYTES"
    for size in ("3GiB", "1MiB..1TiB"):
        words = ("--device", SMALL[:8], "--mem", size, "--", "sh", "-c", script)
        worker = mig.spawn("gpuadmit-sim", "exec", "gpuadmit", "run", *words)
        assert worker.line() == SMALL
        assert worker.line().startswith("allocated")
    mig.await_device(2, available_bytes=0, overrun_bytes=0, foreign_bytes=0)


@needs_plain_build
def test_the_limit_holds_on_an_instance(mig):
    job = Job(mig, mem="4GiB", words=("--enforce", "--device", SMALL))
    assert job.first("use(0); info()") == (4 * GiB, 4 * GiB)
    assert isinstance(job.first("get.MemAlloc_v2(4 * GiB)"), int)
    assert job.first("get.MemAlloc_v2(MiB)") == OUT_OF_MEMORY
    assert job.really_allocated() == 4 * GiB


@pytest.mark.parametrize(("variable", "uuid"), [("0", LARGE), ("1", SMALL), (SMALL, SMALL)])
def test_cuda_visible_devices_names_instances(mig, variable, uuid):
    planned = dry_run(mig, "true", mem="1GiB", env={"CUDA_VISIBLE_DEVICES": variable})
    assert planned["environment"]["CUDA_VISIBLE_DEVICES"] == uuid


def test_a_request_for_several_gpus_gets_no_instance(host):
    small = gpu("t4")
    host.start(machine(gpu(instances=["3g.40gb", "3g.40gb"]), small, small))
    assert [one["uuid"][:4] for one in host.grant("8GiB", "--gpus", 2)["devices"]] == ["GPU-"] * 2
    assert host.refusal("8GiB", "--gpus", 2)["reason"] == "INSUFFICIENT_MEMORY"
    refusal = host.refusal("20GiB", "--gpus", 2, status=4)
    assert "MIG" in refusal["message"]


def test_naming_the_parent_or_an_unknown_instance_speaks_of_mig(mig):
    assert names(mig.refusal("1GiB", "--device", 0, status=4)["message"], "MIG", "instances")
    said = mig.cli("acquire", "--mem", "1GiB", "--device", "MIG-ffff", status=2).stderr
    assert names(said, "MIG-ffff", "MIG instance")


def test_an_xid_that_names_an_instance_touches_only_that_one(mig):
    kept, lost = (mig.grant("1GiB", "--device", uuid) for uuid in (LARGE, SMALL))
    mig.sim("xid", SMALL, 95)
    mig.await_device(2, health="FAULTED")
    assert mig.ending_of(lost)["reason"] == "DEVICE_FAULTED"
    mig.restart()
    assert states(mig) == [("HEALTHY", 1), ("HEALTHY", 1), ("FAULTED", 1)]
    mig.cli("resume", SMALL, "--clear-fault")
    assert states(mig) == [("HEALTHY", 1), ("HEALTHY", 1), ("HEALTHY", 2)]
    assert mig.grant_ids() == [kept["id"]]


@pytest.mark.parametrize(
    "fault", [("xid", 0, 119), ("recovery-action", 0, 1), ("require-reset", 0)]
)
def test_a_fault_and_a_reset_of_the_parent_touch_every_instance(mig, fault):
    for uuid in (LARGE, SMALL):
        mig.grant("1GiB", "--device", uuid)
    mig.sim(*fault)
    eventually(lambda: states(mig) == [("FAULTED", 1)] * 3)
    assert mig.grants() == []
    assert "all of GPU 0" in mig.cli("resume", SMALL, "--clear-fault", status=1).stderr
    assert f"gpuadmit reset {mig.device()['uuid']}" in mig.cli("reset", SMALL, status=2).stderr
    mig.restart()
    assert states(mig) == [("FAULTED", 1)] * 3
    mig.cli("reset", 0)
    assert states(mig) == [("HEALTHY", 2)] * 3


def test_a_lost_parent_takes_its_instances_along_and_brings_them_back(mig):
    mig.grant("1GiB")
    mig.sim("lose", 0)
    eventually(lambda: states(mig) == [("FAULTED", 1)] * 3)
    mig.restart()
    assert (states(mig), mig.grants()) == ([("FAULTED", 1)] * 3, [])
    mig.sim("restore", 0)
    eventually(lambda: states(mig) == [("HEALTHY", 2)] * 3)


def test_a_drain_and_a_reset_of_the_parent_cover_the_instances_holders(mig):
    grant = mig.grant("1GiB", "--device", SMALL)
    mig.cli("drain", 0)
    assert states(mig) == [("DRAINING", 1)] * 3
    mig.cli("resume", 0)
    assert grant["id"] in mig.cli("reset", 0, "--wait", "300ms", status=3).stderr
    assert states(mig) == [("HEALTHY", 1)] * 3


def test_grants_on_instances_survive_a_restart(mig):
    grant = mig.grant("4GiB", holder=mig.gpu_process("2GiB", SMALL))
    before = mig.devices()
    assert mig.restart().devices() == before
    assert mig.grant_ids() == [grant["id"]]


def test_mig_that_is_turned_on_and_off_is_noticed(host):
    grant = host.start(machine(gpu())).grant("1GiB")
    host.sim("mig", 0, "3g.40gb,1g.10gb")
    assert host.device()["available_bytes"] == 0
    await_instances(host, LARGE, SMALL)
    ending = host.ending_of(grant)
    assert (ending["reason"], "MIG mode" in ending["message"]) == ("DEVICE_RESET", True)
    assert host.grant("30GiB")["devices"][0]["uuid"] == LARGE
    host.sim("mig", 0, "off")
    await_instances(host)
    host.await_device(cause="", device_health_generation=3)
    assert host.grant_ids() == []
    host.grant("70GiB")


@pytest.mark.parametrize("while_stopped", [False, True])
def test_a_new_layout_brings_new_records_and_spares_the_instance_that_stays(mig, while_stopped):
    kept, lost = (mig.grant("1GiB", "--device", uuid) for uuid in (LARGE, SMALL))
    if while_stopped:
        mig.crash()
    mig.sim("mig", 0, "3g.40gb,-,2g.20gb")
    if while_stopped:
        mig.start()
    await_instances(mig, LARGE, THIRD)
    assert mig.grant_ids() == [kept["id"]]
    assert mig.ending_of(lost)["reason"] == "DEVICE_RESET"
    assert mig.records(LARGE)[0]["device_ordinal"] == 1
    mig.sim("mig", 0, "3g.40gb,1g.10gb")
    await_instances(mig, LARGE, SMALL)
    assert mig.records(SMALL)[0]["device_health_generation"] == 2
    assert mig.restart().grant_ids() == [kept["id"]]


@pytest.mark.parametrize("when", [(), ("mid-sample",)])
def test_an_instance_that_comes_back_smaller_never_grants_its_old_size(mig, when):
    old = mig.grant("20GiB")
    mig.sim("mig", 0, "1g.10gb,1g.10gb", *when)
    mig.refusal("15GiB", status=None)
    mig.await_device(1, cause="", device_health_generation=2)
    assert mig.records(LARGE)[0]["physical_total_bytes"] == 9984 * MiB
    assert mig.ending_of(old)["reason"] == "DEVICE_RESET"
    assert states(mig)[2] == ("HEALTHY", 1)


def test_sizes_meant_for_whole_gpus_close_only_the_instances_that_they_exceed(host):
    config = '[defaults]\nlimit = "30GiB"'
    host.start(machine(gpu(instances=["3g.40gb", "1g.10gb"])), config)
    _, large, small = host.devices()
    assert (large["capacity_bytes"], small["grantable_bytes"]) == (30 * GiB, 0)
    assert f"{host.config}:4: limit" in small["cause"]


def test_an_instance_has_its_own_table_or_else_its_parents(host):
    config = f'[[device]]\nmatch = "01:00.0"\nenabled = false\n[[device]]\nmatch = "{SMALL}"'
    host.start(machine(gpu(instances=["3g.40gb", "1g.10gb"])), config)
    _, large, small = host.devices()
    assert ("disabled" in large["cause"], small["cause"]) == (True, "")


def test_another_profile_of_the_same_place_and_size_is_a_new_instance(mig):
    mig.sim("mig", 0, "4g.40gb,1g.10gb")
    mig.await_device(1, cause="", device_health_generation=2)
    assert mig.records(LARGE)[0]["model_name"].endswith("4g.40gb")


def test_a_fatal_xid_waits_for_an_instance_that_is_not_known_yet(mig):
    mig.sim("init-time", "500ms")
    mig.sim("mig", 0, "3g.40gb,1g.10gb,1g.10gb")
    mig.sim("xid", THIRD, 95)
    eventually(lambda: states(mig) == [("HEALTHY", 1)] * 3 + [("FAULTED", 1)])


def test_a_client_that_knows_nothing_of_mig_gets_an_instance_only_if_it_must(host):
    def ask(**fields):
        response = host.api.Acquire(bytes=8 * GiB, lease_only=True, ttl_ms=60_000, **fields)
        return [one.uuid[:3] for one in response.grant.devices]

    host.start(machine(gpu(instances=["3g.40gb"]), gpu("t4")))
    assert [ask(), ask(), ask(accepts_mig=True), ask(devices=[LARGE])] == [
        ["GPU"],
        [],
        ["MIG"],
        ["MIG"],
    ]
    host.sim("mig", 1, "-")
    eventually(lambda: host.records(0)[0]["facts"]["mig_mode"])
    assert [ask(), ask(accepts_mig=False)] == [["MIG"], []]


def test_an_engine_that_may_not_read_a_mig_uuid_gets_a_whole_gpu_unless_told(host):
    host.start(machine(gpu(instances=["3g.40gb"]), gpu("t4")))
    assert dry_run(host, "true")["grant"]["devices"][0]["uuid"] == LARGE
    assert dry_run(host, "vllm", "serve", "m")["grant"]["devices"][0]["uuid"].startswith("GPU-")
    words = ("run", "--dry-run", "--mem", "8GiB", "--device", LARGE, "vllm", "serve", "m")
    assert names(host.cli(*words).stderr, "MIG", "UUID")
