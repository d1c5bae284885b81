"""What the plugin publishes, with the chart's account, to a real API server."""

import re
import signal
import time

import pytest

from harness import H100_GRANTABLE, H100_UUID, MiB, eventually, gpu, machine
from harness.cluster import RESOURCES, claim_spec

WHOLE = H100_GRANTABLE // MiB + 1024


@pytest.fixture
def node(bare_node, cluster):
    node = bare_node()
    cluster.await_published(node.name, {H100_UUID: WHOLE})
    return node


def calls_on_slices(cluster):
    metrics = cluster.kubectl("get", "--raw=/metrics").stdout
    return sorted(re.findall(r'^apiserver_request_total\{.*"resourceslices".*', metrics, re.M))


def test_it_calls_nobody_while_nothing_changes_and_writes_nothing_at_a_restart(node, cluster):
    before = cluster.slices(node.name)
    time.sleep(1.5)  # for the event of its own write
    calls = calls_on_slices(cluster)
    node.restart()
    time.sleep(4)
    assert calls
    assert calls_on_slices(cluster) == calls
    node.plugin.die()
    node.start_plugin()
    time.sleep(2)
    assert cluster.slices(node.name) == before


def test_it_goes_down_at_once_and_up_after_the_delay(node, cluster):
    node.plugin.die()
    node.start_plugin(rise_delay="6s")
    started = time.monotonic()
    stranger = node.gpu_process("10GiB")
    cluster.await_published(node.name, {H100_UUID: WHOLE - 10 * 1024})
    ended = time.monotonic()
    stranger.die()
    cluster.await_published(node.name, {H100_UUID: WHOLE})
    assert ended - started < 5
    assert time.monotonic() - ended >= 6


def test_a_drained_gpu_and_a_silent_daemon_are_withdrawn_with_the_reason(node, cluster):
    node.cli("drain", 0)
    eventually(lambda: "drain" in str(cluster.published(node.name)))
    node.cli("resume", 0)
    cluster.await_published(node.name, {H100_UUID: WHOLE})
    node.crash()
    cluster.await_published(node.name, {H100_UUID: "the daemon does not answer"})
    node.await_log("no daemon at")
    node.start()
    cluster.await_published(node.name, {H100_UUID: WHOLE})


def test_slices_that_others_delete_change_or_leave_behind_are_put_right(node, cluster):
    (own,) = cluster.slices(node.name)
    slices = f"{RESOURCES}/resourceslices"
    path = f"{slices}/{own['metadata']['name']}"
    cluster.call("DELETE", path)
    cluster.await_published(node.name, {H100_UUID: WHOLE})
    cluster.call("PATCH", path, {"spec": {"devices": []}})
    cluster.await_published(node.name, {H100_UUID: WHOLE})
    pool = own["spec"]["pool"] | {"name": f"{node.name}/gpu-gone"}
    cluster.create(slices, "left", spec=own["spec"] | {"pool": pool})
    cluster.create(slices, "other", spec=own["spec"] | {"driver": "example.com"})
    eventually(lambda: not cluster.get(f"{slices}/left"))
    assert cluster.call("DELETE", f"{slices}/other")


def test_a_deletion_between_two_watches_is_noticed(node, cluster):
    (own,) = cluster.slices(node.name)
    node.plugin.send_signal(signal.SIGSTOP)
    cluster.api_server.die()
    cluster.start_api_server()
    cluster.call("DELETE", f"{RESOURCES}/resourceslices/{own['metadata']['name']}")
    node.plugin.send_signal(signal.SIGCONT)
    cluster.await_published(node.name, {H100_UUID: WHOLE})


def test_a_second_gpu_is_used_once_the_first_is_full(bare_node, cluster, pods):
    node = bare_node(machine(gpu(), gpu(), gpu("t4")))
    eventually(lambda: len(cluster.published(node.name)) == 3)
    whole = claim_spec(None)
    cel = 'device.attributes["gpuadmit"].computeCapability.compareTo(semver("9.0.0")) >= 0'
    whole["devices"]["requests"][0]["exactly"]["selectors"] = [{"cel": {"expression": cel}}]
    devices = set()
    for name in "ab":
        pods.create(name, whole)
        pods.await_node(name)
        (result,) = pods.claim_of(name)["status"]["allocation"]["devices"]["results"]
        assert result["consumedCapacity"] == {"memory": f"{WHOLE}Mi", "grants": "1"}
        devices.add(result["device"])
    assert len(devices) == 2
    pods.create("c", whole)
    pods.await_unschedulable("c")


def test_a_rotated_token_is_read_and_a_dead_one_is_named(node, cluster):
    node.write("account/token", "expired")
    node.gpu_process("10GiB")
    node.await_log(f"the API server rejects the token in {node.folder}/account/token")
    node.write("account/token", node.new_token())
    cluster.await_published(node.name, {H100_UUID: WHOLE - 10 * 1024})
    node.await_log("publishing works again")


def test_a_missing_driver_is_named_in_the_log(node):
    node.sim("driver", "absent")
    node.restart()
    node.await_log("error: the daemon's use of the driver: ")


def test_a_second_plugin_declines(node):
    assert "another gpuadmit-kubelet-plugin" in node.run(*node.plugin_command(), status=1).stderr


def test_a_missing_feature_gate_is_named_in_the_log_and_to_the_pod(bare_node, cluster, pods):
    cluster.api_server.die()
    cluster.start_api_server(sharing=False)
    try:
        node = bare_node()
        node.await_log("turn on the feature gate DRAConsumableCapacity")
        before = cluster.slices(node.name)
        pods.create("a", "10Gi")
        pods.await_node("a")
        assert "DRAConsumableCapacity" in node.as_kubelet("Prepare", pods.claim_of("a")).error
        time.sleep(2)
        assert (cluster.slices(node.name), node.leftovers()) == (before, [])
    finally:
        cluster.api_server.die()
        cluster.start_api_server()
