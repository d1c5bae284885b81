"""The GPU check's own logic, against the stand-in driver. This shows nothing about a real GPU."""

import json
import os
import re
import sys
from pathlib import Path

import pytest

from harness import BIN, BUILD, H100_GRANTABLE, H100_UUID, ROOT, MiB, gpu, machine
from harness.commands import program
from harness.limit import needs_plain_build
from harness.paths import SANITIZED

CHECK = ROOT / "tests/gpu/check.py"
FAILED, SKIPPED = 1, 77


def check(host, *, status, script=CHECK, smi=None, **options):
    """`smi` is a script that stands in front of nvidia-smi, which it can call as `ask`."""
    prefix = []
    if smi:
        stand_in = BUILD / "lib/gpuadmit/sim/nvidia-smi"
        head = f'#!/bin/sh\ncd {host.folder}\nquery=$*\nask() {{ "{stand_in}" $query; }}\n'
        folder = program(host, "nvidia-smi", head + smi).parent
        prefix = ["sh", "-c", f'PATH={folder}:$PATH exec "$@"', "sh"]
    command = [*prefix, sys.executable, script]
    printed = host.sim("exec", *command, status=status, **options).stdout
    assert printed.startswith("SIMULATED")
    assert "passed" not in printed
    return printed


def failures(printed):
    return re.findall("FAIL  (.*)", printed)


def test_without_a_gpu_it_is_skipped_and_never_passed(host):
    for answer in (None, "echo No devices were found; exit 6", ""):
        if answer is not None:
            program(host, "nvidia-smi", f"#!/bin/sh\n{answer}\n")
        env = {"PATH": str(host.folder / "bin")}
        done = host.run(sys.executable, CHECK, env=env, status=SKIPPED)
        assert done.stdout.startswith("skipped: ")
        assert "passed" not in done.stdout


def test_one_worker_and_then_four_take_every_grantable_byte(h100):
    printed = check(h100, status=SKIPPED)
    sizes = [int(size) for size in re.findall(rf"allocated (\d+) bytes on {H100_UUID}", printed)]
    assert sizes[0] == H100_GRANTABLE
    assert (len(sizes), sum(sizes[1:])) == (5, H100_GRANTABLE - 3 * 1024 * MiB)
    assert printed.count("0 bytes and the processes [] counted as foreign") == 2
    assert "1 of 1 GPUs were filled" in printed


@pytest.mark.parametrize(("name", "count"), [("workstation", 3), ("gb10", 1)])
def test_it_holds_on_unlike_and_unified_gpus(host, name, count):
    assert f"{count} of {count} GPUs were filled" in check(host.start(name), status=SKIPPED)


def test_it_fills_no_gpu_that_is_busy_hidden_or_in_mig_mode(host):
    host.start(machine(gpu("t4"), gpu("t4"), gpu(instances=["1g.10gb"])))
    host.gpu_process("1GiB", 0)
    printed = check(host, status=SKIPPED, env={"CUDA_VISIBLE_DEVICES": "0"})
    assert printed.count("not filled") == 3
    assert "allocated" not in printed


def test_it_fails_where_a_record_differs_from_nvidia_smi(h100):
    printed = check(h100, status=FAILED, smi="ask | sed 's/81559/81560/; s/1b:00/1C:00/'")
    assert failures(printed) == [
        "the PCI address is 0000:1b:00.0, but nvidia-smi says 0000:1c:00.0",
        "the physical total is 85520809984 bytes, and nvidia-smi's 81560 MiB",
    ]


def test_it_fails_where_a_process_or_used_memory_appears_with_the_daemon(h100):
    # Each query is made once before the daemon starts, and then with it running.
    smi = f"""
    second() {{ echo >>$1; [ "$(wc -l <$1)" = 2 ]; }}
    case $1 in
      *memory.used) if second used; then echo "{H100_UUID}, 531"; else echo "{H100_UUID}, 4"; fi ;;
      *compute-apps*) if second apps; then echo "{H100_UUID}, 4242"; else ask; fi ;;
      *) ask ;;
    esac"""
    assert failures(check(h100, status=FAILED, smi=smi)) == [
        "with the daemon running, nvidia-smi lists the compute processes ['4242']",
        "531 MiB is used with the daemon, and 4 MiB was without",
    ]


def test_it_fails_where_nvidia_smi_could_not_have_seen_the_daemon(h100):
    smi = "case $1 in *compute-apps* | *memory.used) ;; *) ask ;; esac"
    assert set(failures(check(h100, status=FAILED, smi=smi))) == {"nvidia-smi sees the workers"}


def test_it_fails_where_the_driver_takes_more_than_its_class_allows(host):
    host.start(machine(gpu(context="4GiB")))
    found = failures(check(host, status=FAILED))
    assert any("cuMemAlloc failed with error 2" in line for line in found)


def test_it_fails_where_a_holders_own_use_counts_as_foreign(h100):
    """As where the driver lists a worker under a pid that the daemon cannot trace to its holder."""
    orders = h100.folder / "orders"
    os.mkfifo(orders)
    # This worker has a process outside its holder's tree allocate, and answer, in its place.
    worker = f"""#!/bin/sh
    [ "$1" = --list ] && exec "{BIN}/cuda-worker" --list
    echo $$ $1 >{orders}
    exec cat"""
    outsider = f"""while read -r pid bytes; do
      tail -f /dev/null -s 0.05 --pid=$pid | cuda-worker $bytes >/proc/$pid/fd/2 &
    done <>{orders}"""
    programs = program(h100, "cuda-worker", worker).parent
    for name in ("gpuadmit", "gpuadmitd"):
        (programs / name).symlink_to(BIN / name)
    h100.spawn("gpuadmit-sim", "exec", "sh", "-c", outsider)

    found = failures(check(h100, status=FAILED, env={"BUILD_DIR": str(h100.folder)}))
    foreign = [re.search(r"(\d+) bytes and the processes (.*) counted as f", one) for one in found]
    assert [len(json.loads(one[2])) for one in foreign] == [1, 4]
    assert all(int(one[1]) > H100_GRANTABLE - 3 * 1024 * MiB for one in foreign)


@pytest.mark.skipif(SANITIZED, reason="a build with sanitizers is not packed")
def test_the_packed_folder_is_small_and_needs_only_the_hosts_c_and_cxx_runtimes(h100):
    h100.run(ROOT / "tests/gpu/pack", h100.folder / "packed")
    folder = (h100.folder / "packed").rename(h100.folder / "copied here")
    assert sum(file.lstat().st_size for file in folder.rglob("*")) < 60 * MiB
    needed = h100.run("ldd", folder / "bin/gpuadmitd", env={"LD_LIBRARY_PATH": f"{folder}/lib"})
    needed.stdout += h100.run("ldd", folder / "bin/cuda-worker").stdout
    found = [Path(path) for path in re.findall(r"=> (.*?)(?: \(0x.*)?$", needed.stdout, re.M)]
    outside = {path.name.split(".")[0] for path in found if folder not in path.parents}
    assert outside <= {"libc", "libm", "libstdc++", "libgcc_s"}
    printed = check(h100, status=SKIPPED, script=folder / "check.py", env={"BUILD_DIR": "/nowhere"})
    assert "1 of 1 GPUs were filled" in printed
    script = folder / "check_terms.py"
    printed = check(h100, status=SKIPPED, script=script, env={"BUILD_DIR": "/nowhere"})
    assert f"driver_fixed_bytes: {527 * MiB} measured" in printed
    script = folder.rename(h100.folder / "without-a-space") / "check_limit.py"
    printed = check(h100, status=SKIPPED, script=script, env={"BUILD_DIR": "/nowhere"})
    assert "skipped: 10 checks held, without runtime, " in printed
    h100.run(sys.executable, script.with_name("check_idle.py"), "--help")


@needs_plain_build
def test_the_limits_check_fails_where_nothing_is_enforced(h100):
    text = f'#!/bin/bash\nexec "{BIN}/gpuadmit" "${{@/--enforce/--no-enforce}}"\n'
    programs = program(h100, "gpuadmit", text).parent
    for name in ("cuda-worker", "gpuadmitd"):
        (programs / name).symlink_to(BIN / name)
    script, env = CHECK.with_name("check_limit.py"), {"BUILD_DIR": str(h100.folder)}
    assert failures(check(h100, status=FAILED, script=script, env=env))[:3] == [
        "driver is shown 85017755648 of 4294967296 bytes",
        "it allocates 4563402752 bytes",
        "its grant is shown as enforced",
    ]


def test_the_check_of_the_terms_fails_where_they_are_too_small(host):
    host.start(machine(gpu(per_mille=20)))
    printed = check(host, status=FAILED, script=CHECK.with_name("check_terms.py"))
    assert failures(printed) == ["driver_budget_per_mille: 20.0 measured, 16 in hopper"]


def test_the_check_of_the_terms_measures_no_gpu_that_is_hidden_from_it(h100):
    script, env = CHECK.with_name("check_terms.py"), {"CUDA_VISIBLE_DEVICES": ""}
    assert "driver_fixed_bytes" not in check(h100, status=SKIPPED, script=script, env=env)


@needs_plain_build
def test_the_check_of_idleness_sees_each_of_two_holders_work_and_rest(h100):
    printed = check(h100, status=SKIPPED, script=CHECK.with_name("check_idle.py"))
    shown = re.findall(r"ok +the holder that (\w+) is shown as (.*)", printed)
    assert shown == [("works", "busy"), ("rests", "idle")] * 2


@needs_plain_build
@pytest.mark.parametrize(
    ("answer", "wrong"), [("nothing", "works .*idle"), ("error", "rests .*unknown")]
)
def test_the_check_of_idleness_fails_where_the_driver_does_not_tell_who_works(h100, answer, wrong):
    h100.sim("answer", 0, "nvmlDeviceGetProcessUtilization", answer)
    printed = check(h100, status=FAILED, script=CHECK.with_name("check_idle.py"))
    assert any(re.search(wrong, line) for line in failures(printed)), printed
