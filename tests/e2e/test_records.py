"""Discovery, and the startup record."""

import json
import shutil

import pytest

from harness import BUILD, H100_GRANTABLE, H100_UUID, GiB, MiB, eventually, gpu, machine

FIELDS = {
    "device_ordinal",
    "model_name",
    "uuid",
    "physical_total_bytes",
    "facts",
    "capacity_bytes",
    "resource_profile",
    "memory_ownership",
    "memory_limit",
    "backend_reserve_bytes",
    "max_active_attempts",
    "lane_count",
    "stream_pool_size",
    "worker_count",
    "install_telemetry",
    "memory_manager_installation",
    "device_health_generation",
    "backend_health_generation",
}


@pytest.mark.parametrize(
    ("hardware", "settings", "figures"),
    [
        ("h100", "", (85017755648, 84167578091, 84167578091, 2420423072, 81747155019)),
        (
            "h100",
            'limit = "64GiB"\nbackend_reserve = "2GiB"',
            (85017755648, 68719476736, 66571993088, 2173253440, 64398739648),
        ),
        (
            "h100",
            'partition = "40GiB"\nfraction = 0.5',
            (85017755648, 21474836480, 21474836480, 1417339200, 20057497280),
        ),
        ("gb10", "", (130663886848, 111064303820, 111064303820, 3406092187, 107658211633)),
        (machine(gpu("t4")), "", (15642329088, 15118041088, 15118041088, 912977296, 14205063792)),
    ],
    ids=["h100", "limit and reserve", "partition", "gb10", "t4"],
)
def test_capacity_is_exact(host, hardware, settings, figures):
    host.start(hardware, settings and f'[[device]]\nmatch = "GPU-6f1c"\n{settings}')
    (record,) = host.records()
    steps = ("visible", "limit", "capacity", "driver", "grantable")
    assert tuple(record["resource_profile"][f"{step}_bytes"] for step in steps) == figures
    assert record["capacity_bytes"] == figures[2]


def test_a_record_has_all_eighteen_fields(h100):
    (record,) = h100.records()
    assert set(record) == FIELDS
    assert record["uuid"] == H100_UUID
    assert record["physical_total_bytes"] == 81559 * MiB
    assert record["facts"]["compute_capability"] == "9.0"
    assert record["facts"]["sm_count"] == 132
    assert record["facts"]["pci_address"] == "0000:1b:00.0"
    assert record["resource_profile"]["class"] == "hopper"
    assert record["memory_ownership"]["kind"] == "WHOLE_DEVICE"
    assert record["memory_limit"]["headroom_bytes"] == 500 * MiB
    assert record["memory_manager_installation"]["status"] == "OWNED"
    counts = ("max_active_attempts", "lane_count", "stream_pool_size", "worker_count")
    assert [record[name] for name in counts] == [64, 64, 128, 2]
    assert (record["device_health_generation"], record["backend_health_generation"]) == (1, 1)


def test_a_record_stays_as_it_was_frozen(h100):
    before = h100.records()
    h100.grant("10GiB")
    h100.gpu_process("20GiB")
    h100.await_device(foreign_bytes=20 * GiB)
    assert h100.records() == before


def test_ordinals_follow_pci_order_not_nvmls(host):
    host.start("workstation")
    names = [record["model_name"] for record in host.records()]
    assert names == ["NVIDIA A100-SXM4-80GB", "NVIDIA GeForce RTX 4090", "Tesla T4"]
    (device,) = host.grant("60GiB")["devices"]
    assert device["uuid"].startswith("GPU-a100")
    assert device["device_ordinal"] == 0


@pytest.mark.parametrize("name", ["1", "GPU-4090", "gpu-409021E8", "0000:41:00.0", "41:00.0"])
def test_a_device_is_named_in_any_of_its_ways(host, name):
    (record,) = host.start("workstation").records(name)
    assert record["device_ordinal"] == 1


def test_a_gpu_without_memory_figures_is_unified(host):
    (record,) = host.start("gb10").records()
    assert record.get("physical_total_bytes") is None
    assert record["facts"]["integrated"]
    assert record["resource_profile"]["terms"]["unified"]
    assert record["resource_profile"]["host_floor_bytes"] == 130663886848 // 16
    assert host.grant(107658211633)["bytes"] == 107658211633


def test_a_class_takes_its_ancestors_terms(host):
    (record,) = host.start(machine(gpu("b200"))).records()
    assert record["resource_profile"]["class"] == "b200"
    assert record["resource_profile"]["terms"]["driver_fixed_bytes"] == GiB


def test_without_cuda_a_device_is_incomplete_and_grants(host):
    (record,) = host.start(machine(gpu(), driver={"cuda": False})).records()
    installation = record["memory_manager_installation"]
    assert installation["status"] == "INCOMPLETE"
    assert "CUDA" in installation["cause"]
    assert record["resource_profile"]["grantable_bytes"] == H100_GRANTABLE
    host.grant("70GiB")


def test_a_gpu_in_mig_mode_says_why_it_does_not_grant(host):
    # CUDA does not list it, so it comes after those that have an ordinal there.
    whole, mig = host.start(machine(gpu(mig=True), gpu())).records()
    assert mig["memory_manager_installation"]["status"] == "UNINSTALLED"
    assert "MIG" in mig["memory_manager_installation"]["cause"]
    assert host.grant("1GiB")["devices"][0]["uuid"] == whole["uuid"]
    assert "MIG" in host.refusal("1GiB", "--device", 1, status=4)["message"]


def test_a_disabled_device_does_not_grant(host):
    host.start("h100", "[defaults]\nenabled = false")
    assert host.records()[0]["memory_manager_installation"]["status"] == "UNINSTALLED"
    assert not host.refusal("1GiB", status=4)["waiting_can_help"]


def test_a_gpu_that_appears_late_gets_a_record(host):
    host.start(machine(gpu(), gpu("t4", present=False)))
    assert len(host.records()) == 1
    host.sim("plug", 1)
    eventually(lambda: len(host.records()) == 2)
    host.await_device(1, health="HEALTHY", device_health_generation=1)
    assert host.device(0)["device_health_generation"] == 1


def test_old_records_are_readable_with_the_daemon_stopped(h100):
    h100.restart()
    served = h100.records("--all")
    assert [record["backend_health_generation"] for record in served] == [1, 2]
    h100.stop()
    printed = h100.run("gpuadmitd", "--state-dir", h100.state, "--print-records").stdout
    assert json.loads(printed)["records"] == served


def start_on_libraries(host, *folders):
    """Starts the daemon without --simulate, with these folders as its library path."""
    host.start().stop()
    shutil.rmtree(host.state)
    host.machine = None
    path = ":".join(str(BUILD / folder) for folder in folders)
    return host.start(env={"LD_LIBRARY_PATH": path, "GPUADMIT_SIM_DIR": f"{host.socket}.sim"})


def test_the_driver_is_found_on_the_normal_search_path(host):
    start_on_libraries(host, "lib/gpuadmit/sim")
    assert not host.json("status")["simulated"]
    assert host.grant(H100_GRANTABLE)["devices"][0]["uuid"] == H100_UUID


def test_each_missing_nvml_function_leaves_only_its_fact_unknown(host):
    (record,) = start_on_libraries(host, "tests/least_nvml", "lib/gpuadmit/sim").records()
    assert (record["model_name"], record["uuid"], record["physical_total_bytes"]) == (None,) * 3
    assert record["memory_manager_installation"]["status"] == "INCOMPLETE"
    host.grant("1GiB")


@pytest.mark.parametrize("mig", [False, True])
def test_a_discrete_gpu_of_unknown_size_is_not_given_the_hosts_memory(host, mig):
    blind = {
        "cuda": False,
        "not_supported": ["nvmlDeviceGetMemoryInfo_v2", "nvmlDeviceGetMemoryInfo"],
    }
    (record,) = host.start(
        machine(gpu(mig=mig), driver=blind), '[defaults]\nlimit = "60GiB"'
    ).records()
    assert (record["facts"]["visible_bytes"], record["facts"]["integrated"]) == (0, False)
    assert record["memory_manager_installation"]["status"] == "UNINSTALLED"
    host.refusal("1GiB", status=4 if mig else 3)  # a later probe may learn the size
