"""`gpuadmit calibrate` against stand-ins with hidden terms, and terms that prove too small."""

import json
import os
import shutil
import signal
import stat

import pytest

from harness import H100_GRANTABLE, H100_VISIBLE, ROOT, GiB, MiB, eventually, gpu, machine
from harness.commands import names
from harness.limit import Job, needs_plain_build
from harness.machines import instance_uuid

CLASSES = 'class_dir = "."'
GB10 = {"name": "NVIDIA GB10", "nvml_total": None, "cuda_total": 130663886848, "integrated": True}
UNIFIED_HOST = {"host": {"memory_total": 130663886848, "memory_available": "117GiB"}}
# The context, the first kernel and the slack in MiB, and the per mille.
HIDDEN = {
    "t4": (gpu("t4"), {}, (107, 9, 6, 3)),
    "h100": (gpu(), {}, (1400, 250, 40, 31)),
    "gb10": (gpu(**GB10, compute_capability="12.1"), UNIFIED_HOST, (610, 64, 22, 21)),
    "instance": (gpu(instances=["1g.10gb"]), {}, (90, 14, 10, 16)),
    "wsl": (gpu("4090"), {"driver": {"wsl": True}}, (380, 30, 12, 8)),
}


def with_hidden_terms(name):
    keys, tables, (context, kernel, slack, per_mille) = HIDDEN[name]
    sizes = {"context": context * MiB, "kernel": kernel * MiB, "slack": slack * MiB}
    return machine(keys | sizes | {"per_mille": per_mille}, **tables)


def class_file(host, name="nvidia-h100-80gb-hbm3"):
    return host.folder / name / "HARDWARE.toml"


def paused(host):
    """A calibration whose first process has its context, and goes on after `unhang`."""
    host.sim("hang-launches", 0)
    process = host.spawn("gpuadmit", "calibrate", 0, "--write")
    eventually(lambda: host.device()["used_bytes"])
    return process


def fails_without_a_result(host, process):
    host.sim("unhang", 0)
    done = process.finish()
    assert (done.returncode, done.stdout) == (1, "")
    assert list(host.folder.glob("*/HARDWARE.toml")) == []
    host.await_device(granted_bytes=0, used_bytes=0, orphan_bytes=0)
    return done.stderr.splitlines()[-1]


@pytest.mark.parametrize("name", HIDDEN)
def test_it_measures_hidden_terms_within_two_percent_and_never_writes_less(host, name):
    context, kernel, slack, per_mille = HIDDEN[name][2]
    device = host.start(with_hidden_terms(name), CLASSES).records()[-1]["uuid"]
    output = host.json("calibrate", device, "--write")
    hidden = {
        "fixed_bytes": (context + kernel) * MiB,
        "slack_bytes": slack * MiB,
        "per_mille": per_mille,
    }
    assert output["measured"] == pytest.approx(hidden, rel=0.02)
    assert (len(output["repeats"]), output["simulated"]) == (3, True)
    assert host.grants() == []

    profile = host.restart().records(device)[0]["resource_profile"]
    terms = profile["terms"]
    assert (profile["class"], profile["estimated"], terms) == (
        output["class"],
        False,
        output["terms"],
    )
    parts = output["measured"]["fixed_bytes"] + output["measured"]["slack_bytes"]
    assert terms["driver_fixed_bytes"] == parts + output["margin"]["fixed_bytes"]
    assert terms["driver_fixed_bytes"] > (context + kernel + slack) * MiB
    assert terms["driver_budget_per_mille"] >= max(16, per_mille)
    assert terms["unified"] == (name == "gb10")
    assert host.findings("classes") == []


def test_a_grant_that_the_shipped_terms_could_not_keep_is_kept_after_it(host):
    def fills():
        words = ("--mem", "1MiB..1TiB", "--", "sh", "-c", "cuda-worker $GPUADMIT_BYTES </dev/null")
        return host.sim("exec", "gpuadmit", "run", *words, status=None).returncode == 0

    host.start(with_hidden_terms("h100"), CLASSES)
    assert not fills()
    host.cli("calibrate", 0, "--write")
    host.restart()
    assert fills()


def test_it_prints_a_class_file_and_its_progress_and_installs_nothing_unasked(host):
    done = host.start("h100", CLASSES).cli("calibrate", 0)
    assert '[hardware]\nnvml_name = "NVIDIA H100 80GB HBM3"\n' in done.stdout
    assert "SIMULATED" in done.stdout
    assert names(done.stdout, "527.0 MiB", "512.0 MiB")
    assert done.stderr.count("repeat 3 of 3") == 6
    assert not class_file(host).exists()


def test_a_class_of_one_model_leaves_the_others_of_its_capability_alone(host):
    host.start(machine(gpu(), gpu(instances=["1g.10gb", "1g.10gb", "2g.20gb"])), CLASSES)
    host.cli("calibrate", instance_uuid(1, 0), "--write")
    own = "nvidia-h100-80gb-hbm3-mig-1g-10gb"
    classes = [one["resource_profile"]["class"] for one in host.restart().records()]
    assert classes == ["hopper", "hopper", own, own, "hopper"]


def test_a_class_whose_name_matches_no_gpu_is_a_warning_with_the_nearest(host):
    host.write(class_file(host), '[hardware]\nnvml_name = "Tesla  T4"\ninherits = "hopper"')
    (warning,) = host.start("workstation", CLASSES).json("status")["warnings"]
    assert names(warning, '"Tesla  T4"', '"Tesla T4"')


def test_a_name_stays_text_in_the_file_and_in_its_path(host):
    name = '../A "B" \\ é'
    output = host.start(machine(gpu(name=name)), CLASSES).json("calibrate", 0, "--write")
    assert output["class"] == "nvidia-a-b"
    assert host.restart().records()[0]["resource_profile"]["class"] == "nvidia-a-b"


def test_it_replaces_a_file_only_when_told_to_and_leaves_it_readable(host):
    host.start("h100", CLASSES)
    path = host.write(class_file(host), "the admin's own")
    assert "--force" in host.cli("calibrate", 0, "--write", status=1).stderr
    assert (path.read_text(), host.events("GRANTED")) == ("the admin's own", [])
    printed = host.cli("calibrate", 0, "--write", "--force", umask=0o077).stdout
    assert (path.read_text(), stat.S_IMODE(path.stat().st_mode)) == (printed, 0o644)
    path.parent.rename(host.folder / "renamed")
    assert "renamed" in host.cli("calibrate", 0, "--write", "--force", status=1).stderr


def test_a_file_that_appears_meanwhile_stays_and_the_result_is_shown(host):
    process = paused(host.start("h100", CLASSES))
    path = host.write(class_file(host), "the admin's own")
    host.sim("unhang", 0)
    done = process.finish()
    assert (done.returncode, path.read_text()) == (1, "the admin's own")
    assert "driver_fixed_bytes" in done.stderr


def test_simulated_terms_never_go_among_the_real_classes(h100):
    assert "simulated" in h100.cli("calibrate", 0, "--write", status=1).stderr


def test_a_device_that_grants_nothing_is_not_measured(host):
    assert "MIG mode" in host.start("mig").cli("calibrate", 1, status=1).stderr


@pytest.mark.parametrize("other", ["holder", "stranger", "small stranger"])
def test_it_waits_for_an_idle_gpu(h100, other):
    process = h100.gpu_process("20MiB" if other == "small stranger" else "1GiB")
    if other == "holder":
        h100.grant("1GiB", holder=process)
    h100.cli("calibrate", 0, "--wait", "300ms", status=3)
    calibration = h100.spawn("gpuadmit", "calibrate", "--json", 0)
    assert f"pid {process.pid}" in calibration.line(calibration.stderr)
    process.die()
    assert json.loads(calibration.finish().stdout)["measured"]["fixed_bytes"] == 527 * MiB


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_it_has_the_whole_device_and_an_interrupt_leaves_nothing(host, number):
    process = paused(host.start("h100", CLASSES))
    assert [grant["bytes"] for grant in host.grants()] == [H100_GRANTABLE]
    os.kill(process.pid, number)
    host.await_device(granted_bytes=0, free_bytes=H100_VISIBLE, uses=[])
    assert not class_file(host).exists()


@pytest.mark.parametrize("stays", [True, False])
def test_a_stranger_that_came_meanwhile_spoils_the_result(host, stays):
    process = paused(host.start("h100", CLASSES))
    stranger = host.gpu_process("1MiB")
    host.await_device(foreign_bytes=MiB)
    if not stays:
        stranger.die()
    assert f"pid {stranger.pid}" in fails_without_a_result(host, process)


def test_repeats_that_disagree_give_no_result(host):
    process = paused(host.start("h100", CLASSES))
    host.gpu_process("100MiB", listing="unknown")
    assert names(fails_without_a_result(host, process), "527.0 MiB", "627.0 MiB")


def test_a_fault_ends_it(host):
    process = paused(host.start("h100", CLASSES))
    host.sim("xid", 0, 79)
    host.await_device(health="FAULTED")
    assert "has ended" in fails_without_a_result(host, process)


def test_it_keeps_well_clear_of_a_unified_devices_ceiling(host):
    said = host.start("gb10", CLASSES).cli("calibrate", 0).stderr
    assert "15.8 GiB" in said.splitlines()[-1]
    process = paused(host)
    host.sim("host-use", "75GiB")
    assert "ceiling" in fails_without_a_result(host, process)


def test_its_kernel_is_ptx_that_nvidias_assembler_takes(host):
    if not shutil.which("ptxas"):
        pytest.skip("the CUDA Toolkit is not installed")
    source = (ROOT / "client/measure/main.cc").read_text()
    kernel = host.write("kernel.ptx", source.partition('R"(')[2].partition(')";')[0])
    host.run("ptxas", "--gpu-name=sm_90", kernel, "-o", host.folder / "kernel.cubin")
    assert b"nothing" in (host.folder / "kernel.cubin").read_bytes()


def test_doctor_offers_it_for_each_model_whose_terms_are_an_estimate(host):
    host.start(machine(gpu(), gpu("t4"), gpu("t4"), gpu("b200"), gpu(instances=["1g.10gb"])))
    found = host.json("doctor")["findings"]
    offers = [one["advice"].partition(": ")[2] for one in found if "calibrate" in one["advice"]]
    assert offers == [f"gpuadmit calibrate {ordinal} --write" for ordinal in (1, 3, 5)]


@needs_plain_build
def test_doctor_says_by_how_much_the_terms_are_too_small_though_nothing_overruns(host):
    job = Job(host.start(machine(gpu(context="1500MiB"))), mem="40GiB")
    job.first("use(0); get.MemAlloc_v2(1000 * MiB)")
    shortfall = eventually(lambda: host.device()["shortfall"])
    assert host.device()["overrun_bytes"] == 0
    assert (shortfall["allocated_bytes"], shortfall["driver_bytes"]) == (1000 * MiB, 1500 * MiB)
    assert shortfall["holder"]["bytes"] == 1500 * MiB - GiB - 16 * MiB
    job.first.process.end()
    (finding,) = host.findings("terms")
    assert "460.0 MiB" in finding
