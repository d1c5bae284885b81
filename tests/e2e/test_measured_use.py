"""What processes really use: strangers, overruns, orphans and the device rule."""

import os
import shlex

import pytest

from harness import H100_GRANTABLE, GiB, eventually, gpu, machine
from harness.namespaces import own_pids

PARTITION = '[[device]]\nmatch = "GPU-6f1c"\npartition = "40GiB"'


def allocate_in_child(shell, size):
    """Starts a GPU process under a bash that reads commands, and returns its pid."""
    return int(shell.ask(f"gpuadmit-sim use 0 {size} </dev/null &").split()[1])


def test_a_stranger_is_charged_and_named(h100):
    stranger = h100.gpu_process("70GiB")
    h100.await_device(foreign_bytes=70 * GiB, available_bytes=6585227339)
    (device,) = h100.refusal("10GiB")["devices"]
    assert [(use["kind"], use["pid"]) for use in device["uses"]] == [("FOREIGN", stranger.pid)]
    assert f"pid {stranger.pid}" in h100.cli("acquire", "--mem", "10GiB", status=3).stderr
    h100.refusal(6585227339 + 1)
    h100.grant(6585227339)


@pytest.mark.parametrize("listing", ["graphics", "mps"])
def test_a_process_counts_once_whichever_lists_have_it(h100, listing):
    h100.gpu_process("30GiB", listing=listing)
    h100.await_device(foreign_bytes=30 * GiB)


def test_use_of_unknown_size_counts_through_the_free_figure(h100):
    h100.gpu_process("70GiB", listing="unknown")
    h100.await_device(limited_by_free=True)
    h100.refusal("10GiB")


def test_under_a_partition_neighbours_count_only_through_free_memory(host):
    host.start("h100", PARTITION)
    host.gpu_process("50GiB")
    host.await_device(foreign_bytes=0, limited_by_free=True)
    host.refusal("30GiB")
    host.grant("20GiB")


def test_an_overrun_is_charged_to_its_owner(h100):
    holder = h100.gpu_process("1GiB")
    grant = h100.grant("10GiB", "--label", "greedy", holder=holder)
    assert holder.ask("15GiB") == "ok"
    device = h100.await_device(overrun_bytes=4123168608, available_bytes=65812826347)
    (overrun,) = (use for use in device["uses"] if use["kind"] == "OVERRUN")
    assert (overrun["grant_id"], overrun["pid"]) == (grant["id"], holder.pid)
    assert "greedy" in h100.cli("status").stdout


def test_an_adopted_server_is_counted_once(h100):
    server = h100.gpu_process("60GiB")
    h100.await_device(foreign_bytes=60 * GiB)
    h100.grant("60GiB", holder=server)
    h100.await_device(foreign_bytes=0, available_bytes=H100_GRANTABLE - 61 * GiB)


def test_a_shells_earlier_job_is_not_taken_for_its_next(h100):
    shell = h100.spawn("bash")
    allocate_in_child(shell, "50GiB")
    h100.await_device(foreign_bytes=50 * GiB)
    assert shell.ask("gpuadmit acquire --mem 50GiB; echo $?") == "3"


def become_familiar(host, **expected):
    """Samples until the probe trusts what it knows of each process, and reads /proc no more."""
    for _ in range(3):
        host.await_device(**expected)


def test_a_process_that_has_lost_its_parent_is_no_longer_its_grandparents_to_adopt(h100):
    shell = h100.spawn("bash")
    shell.ask("(gpuadmit-sim use 0 50GiB </dev/null & wait) &")
    become_familiar(h100, foreign_bytes=50 * GiB)
    h100.grant("50GiB", "--dry-run", holder=shell)
    shell.ask("kill $!; wait; echo")
    h100.refusal("50GiB", holder=shell)


def test_a_reused_pid_is_a_new_process_even_at_the_same_size(host):
    # Only in a namespace of its own may a test choose the next pid.
    shell = host.configure(config="", interval="10m").spawn(*own_pids("--mount-proc"), "bash")
    shell.tell(shlex.join(map(str, host.daemon_command())) + " &")
    host.await_serving()
    pid = allocate_in_child(shell, "5GiB")
    shell.ask("gpuadmit acquire --mem 10GiB")
    become_familiar(host, granted_bytes=10 * GiB, foreign_bytes=5 * GiB)
    shell.ask(f"kill {pid}; wait {pid}; echo {pid - 1} >/proc/sys/kernel/ns_last_pid; echo")
    assert allocate_in_child(shell, "5GiB") == pid
    device = host.device()
    assert (device["used_bytes"], device["foreign_bytes"]) == (5 * GiB, 0)


def test_descendants_count_for_their_holder(h100):
    shell = h100.spawn("bash")
    h100.grant("30GiB", holder=shell)
    allocate_in_child(shell, "10GiB")
    allocate_in_child(shell, "12GiB")
    h100.await_device(used_bytes=22 * GiB, foreign_bytes=0, overrun_bytes=0)


@pytest.mark.parametrize("config", ["", PARTITION], ids=["whole device", "partition"])
def test_a_dead_holders_child_stays_charged_as_an_orphan(host, config):
    idle = host.start("h100", config).device()["available_bytes"]
    shell = host.spawn("bash")
    host.grant("20GiB", holder=shell)
    child = allocate_in_child(shell, "12GiB")
    host.await_device(used_bytes=12 * GiB)
    shell.die()
    host.await_device(granted_bytes=0, orphan_bytes=12 * GiB, available_bytes=idle - 12 * GiB)
    host.restart()
    assert host.device()["orphan_bytes"] == 12 * GiB
    os.kill(child, 9)
    host.await_device(orphan_bytes=0, available_bytes=idle)


def test_released_bytes_that_are_still_in_use_are_not_granted_again(host):
    host.start("h100", interval="10m")
    holder = host.gpu_process("1GiB")
    grant = host.grant("60GiB", holder=holder)
    assert holder.ask("60GiB") == "ok"
    host.cli("release", grant["id"])
    assert host.refusal("60GiB")["devices"][0]["orphan_bytes"] == 60 * GiB


def test_host_jobs_take_from_a_unified_device(host):
    host.start("gb10")
    holder = host.gpu_process("1GiB")
    host.grant("60GiB", holder=holder)
    assert holder.ask("60GiB") == "ok"
    host.await_device(free_bytes=57 * GiB)
    host.grant("20GiB", "--dry-run")
    host.sim("host-use", "33GiB")
    host.await_device(free_bytes=24 * GiB)
    assert host.refusal("20GiB")["devices"][0]["limited_by_free"]


def test_without_process_lists_the_device_rule_still_holds(host):
    lists = [f"nvmlDeviceGetComputeRunningProcesses_v{version}" for version in (2, 3)]
    host.start(machine(gpu(), driver={"not_supported": lists}))
    assert host.records()[0]["memory_manager_installation"]["status"] == "INCOMPLETE"
    host.gpu_process("70GiB")
    host.await_device(limited_by_free=True)
    host.refusal("10GiB")


def test_a_worker_in_its_own_pid_namespace_holds_its_own_use(h100):
    container = h100.spawn(*own_pids(), "bash")
    grant_id = container.ask("gpuadmit acquire --mem 20GiB --pid 1")
    allocate_in_child(container, "15GiB")
    h100.await_device(used_bytes=15 * GiB, foreign_bytes=0)
    assert h100.grant_ids() == [grant_id]
    container.die()
    h100.await_device(granted_bytes=0, available_bytes=H100_GRANTABLE)


def test_the_history_tells_who_had_the_memory_and_each_grants_peak(h100):
    holder = h100.gpu_process("1GiB")
    h100.grant("20GiB", "--label", "victim", holder=holder)
    for size in (9, 4):
        assert holder.ask(f"{size}GiB") == "ok"
        h100.await_device(used_bytes=size * GiB)
    stranger = h100.gpu_process("70GiB")
    h100.await_device(foreign_bytes=70 * GiB)
    assert holder.ask("19GiB") == "out of memory"
    holder.die()
    (ended,) = eventually(lambda: h100.events("ENDED"))
    assert (ended["subject"]["name"], ended["peak_bytes"]) == ("victim", 9 * GiB)
    assert (ended["uses"][0]["pid"], ended["uses"][0]["bytes"]) == (stranger.pid, 70 * GiB)
    assert f"pid {stranger.pid}" in h100.cli("events").stdout


def test_a_holder_with_two_grants_shows_its_use_and_peak_once(h100):
    holder = h100.gpu_process("15GiB")
    first, second = (h100.grant("10GiB", holder=holder)["id"] for _ in range(2))
    assert holder.ask("2GiB").startswith("ok")
    h100.await_device(used_bytes=2 * GiB)
    parts = [grant["devices"][0] for grant in h100.grants()]
    assert [(part["used_bytes"], part["peak_bytes"], part["use_shown_in"]) for part in parts] == [
        (2 * GiB, 15 * GiB, ""),
        (0, 0, first),
    ]
    for grant_id in (first, second):
        h100.cli("release", grant_id)
    assert [event["peak_bytes"] for event in h100.events("ENDED")] == [None, 15 * GiB]
