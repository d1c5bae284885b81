"""The plugin's side of a claim, with the test in the kubelet's place."""

import itertools
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from harness import H100_UUID, GiB, eventually, gpu, machine
from harness.cgroups import hierarchies
from harness.cluster import claim_spec

# Kills its process before its Nth change to a file or message to anyone, once ARMED exists.
KILLER = r"""
#define _GNU_SOURCE
#include <dlfcn.h>
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>
static _Atomic int count;
#define HOOK(name) long name(long a, long b, long c) { \
  if (!access(getenv("ARMED"), F_OK) && ++count == atoi(getenv("STEP"))) raise(SIGKILL); \
  return ((long (*)(long, long, long))dlsym(RTLD_NEXT, #name))(a, b, c); }
HOOK(mkdir) HOOK(rename) HOOK(remove) HOOK(sendmsg)
"""


@pytest.fixture
def node(bare_node):
    return bare_node()


@pytest.fixture
def allocate(pods):
    def allocated(name, claim="10Gi"):
        pods.create(name, claim)
        pods.await_node(name)
        return pods.claim_of(name)

    return allocated


def prepare(node, claim):
    outcome = node.as_kubelet("Prepare", claim)
    assert outcome.error == ""
    return outcome


def unprepare(node, claim):
    assert node.as_kubelet("Unprepare", claim).error == ""


def variables(node):
    """Those that a container of the one claim would get, if it can start."""
    for path in node.cdi_dir.glob("*.json"):
        (device,) = json.loads(path.read_text())["devices"]
        return dict(entry.split("=", 1) for entry in device["containerEdits"]["env"])
    return {}


def is_whole(node):
    ids = node.grant_ids()
    return ids and sorted(variables(node).get("GPUADMIT_GRANT_ID", "").split(",")) == sorted(ids)


def test_prepare_and_unprepare_can_be_repeated(node, allocate):
    claim = allocate("a")
    with ThreadPoolExecutor() as pool:
        first, *others = pool.map(prepare, [node] * 4, [claim] * 4)
    assert others == [first] * 3
    ids = [f"nvidia.com/gpu={H100_UUID}", f"gpuadmit/claim={claim['metadata']['uid']}"]
    assert [list(device.cdi_device_ids) for device in first.devices] == [ids]
    assert [grant["bytes"] for grant in node.grants()] == [9 * GiB]
    given = variables(node)
    assert (given["GPUADMIT_BYTES"], given["GPUADMIT_FRACTION"]) == (str(9 * GiB), "0.1136")
    for _ in range(2):
        unprepare(node, claim)
        assert node.leftovers() == []
    assert prepare(node, claim) == first


def test_a_kill_at_each_step_loses_and_doubles_nothing(bare_node, allocate):
    node = bare_node(machine(gpu(), gpu()))
    apart = [{"distinctAttribute": "gpuadmit/uuid"}]
    claim = allocate("a", claim_spec("9Gi", "9Gi", parameters={"enforce": True}, constraints=apart))
    killer, armed = node.folder / "killer.so", node.folder / "armed"
    node.run("gcc", "-shared", "-fPIC", node.write("killer.c", KILLER), "-o", killer)

    def survives(call, step):
        node.plugin.die()
        node.start_plugin(["env", f"LD_PRELOAD={killer}", f"ARMED={armed}", f"STEP={step}"])
        armed.touch()
        try:
            call(node, claim)
        except grpc.RpcError:
            assert node.plugin.wait(5) != 0
            return False
        finally:
            armed.unlink()
            node.plugin.die()
            node.start_plugin()
        return True

    for step in itertools.count(1):
        done = [survives(prepare, step)]
        prepare(node, claim)
        assert is_whole(node)
        assert len({grant["devices"][0]["uuid"] for grant in node.grants()}) == 2
        assert len(node.grants()) == 2
        done.append(survives(unprepare, step))
        unprepare(node, claim)
        assert node.leftovers() == []
        if all(done):
            break
    assert step > 10


def test_a_claim_waits_for_memory_and_keeps_nothing_if_it_does_not_come(bare_node, allocate):
    node = bare_node(machine(gpu(), gpu()))
    claim = allocate("a", claim_spec("60Gi", "60Gi"))
    second = claim["status"]["allocation"]["devices"]["results"][1]["device"]
    stranger = node.gpu_process("40GiB", gpu=second.replace("gpu", "GPU"))
    eventually(lambda: any(device["foreign_bytes"] for device in node.devices()))
    assert "40.0 GiB foreign gpuadmit-sim" in node.as_kubelet("Prepare", claim, timeout=3).error
    assert node.leftovers() == []
    with ThreadPoolExecutor() as pool:
        call = pool.submit(prepare, node, claim)
        eventually(node.waiters)
        node.restart()
        stranger.die()
        assert len(call.result().devices) == 2
    assert len(node.grants()) == 2


def test_a_claim_is_exempt_from_the_hosts_quotas(bare_node, allocate):
    node = bare_node(config='[access]\ndefault_quota = "1GiB"')
    prepare(node, allocate("a"))
    assert is_whole(node)


@pytest.mark.parametrize("loss", ["grant", "state", "record", "damaged record", "CDI file"])
def test_what_a_prepared_claim_loses_comes_back(node, allocate, loss):
    prepare(node, allocate("a"))
    (before,) = node.grants()
    node.plugin.die()
    if loss == "grant":
        node.cli("release", before["id"])
    elif loss == "state":
        node.crash()
        shutil.rmtree(node.state)
        node.start()
    elif loss == "damaged record":
        next(node.claims_dir.glob("*/claim.json")).write_text('{"uid": ')
    elif loss == "record":
        shutil.rmtree(node.claims_dir)
    shutil.rmtree(node.cdi_dir)
    node.start_plugin()
    eventually(lambda: is_whole(node))
    (after,) = node.grants()
    assert (after["bytes"], after["pods"]) == (before["bytes"], before["pods"])
    assert (after["request_id"] == before["request_id"]) == (loss not in ("grant", "state"))


@pytest.mark.parametrize("has_record", [True, False])
def test_a_claim_that_ended_unnoticed_is_cleared_away(node, pods, allocate, has_record):
    prepare(node, allocate("a"))
    node.plugin.die()
    pods.clear(force=True)
    if not has_record:
        shutil.rmtree(node.claims_dir)
    others = [node.write("cdi/nvidia.json", "{}")]
    node.write("cdi/gpuadmit-claim_0123.json.new", "{")
    node.start_plugin()
    eventually(lambda: not node.leftovers())
    assert list(node.cdi_dir.iterdir()) == others


def test_what_pods_hold_beyond_their_claims_is_not_published(node, cluster, allocate):
    prepare(node, allocate("a"))
    whole = cluster.published(node.name)[H100_UUID]
    node.cli("resize", node.grant_ids()[0], "19GiB")
    cluster.await_published(node.name, {H100_UUID: whole - 10 * 1024})
    node.cli("acquire", "--mem=4GiB", "--pod=0a1b2c3d-0000-4000-8000-00000000000a")
    cluster.await_published(node.name, {H100_UUID: whole - 15 * 1024})


def test_a_claim_that_has_lost_its_grant_keeps_a_place_in_the_queue(node, allocate):
    def job():
        return node.spawn("gpuadmit", "run", "--mem=60GiB", "--wait=forever", "--", "sleep", "600")

    claim = allocate("a", "60Gi")
    prepare(node, claim)
    for next_step in ("it is granted", "it is unprepared"):
        first = job()
        eventually(node.waiters)
        node.cli("release", node.grant_ids()[0])
        eventually(lambda: [one["user"] for one in node.waiters()] == ["kubernetes"])
        assert variables(node) == {}
        if next_step == "it is granted":
            second = job()
            eventually(lambda: len(node.waiters()) == 2)
            first.terminate()
            eventually(lambda: is_whole(node))
            second.terminate()
        else:
            unprepare(node, claim)
        eventually(lambda: not node.waiters())
    assert node.leftovers() == []


def test_a_claim_that_the_kubelet_forgot_makes_way_for_the_next(node, pods, allocate):
    prepare(node, allocate("a", "60Gi"))
    pods.clear(force=True)
    claim = allocate("b", "60Gi")
    node.as_kubelet("Prepare", claim, timeout=2)
    prepare(node, claim)
    assert len(node.grants()) == 1


def test_a_shared_claim_that_is_in_use_outlasts_an_early_unprepare(node, cluster, pods):
    cluster.create(pods.CLAIMS, "shared", spec=claim_spec("10Gi"))
    pod = pods.create("a", {"resourceClaimName": "shared"})["metadata"]["uid"]
    pods.await_node("a")
    claim = cluster.get(f"{pods.CLAIMS}/shared")
    prepare(node, claim)
    join = 'mkdir -p "$0" && echo $$ >"$0/cgroup.procs" && exec gpuadmit-sim use 0 2GiB'
    mount, _ = hierarchies().get("") or hierarchies()["pids"]
    user = node.spawn("sh", "-c", join, mount / f"kubepods/pod{pod}")
    assert user.line().startswith("ok")
    unprepare(node, claim)
    assert is_whole(node)
    user.die()
    pods.delete("a", force=True)
    eventually(lambda: not node.leftovers())


def test_a_limit_follows_a_resize_and_outlasts_damage(node, allocate):
    prepare(node, allocate("a", claim_spec("10Gi", parameters={"enforce": True})))
    eventually(lambda: node.grants()[0]["limit_bytes"] == 9 * GiB)
    node.cli("resize", node.grant_ids()[0], "5GiB")
    eventually(lambda: node.grants()[0]["limit_bytes"] == 5 * GiB)
    (counters,) = node.claims_dir.glob("*/counters")
    sound = counters.read_bytes()
    counters.write_bytes(b"x")
    eventually(lambda: counters.read_bytes()[:16] == sound[:16])
    assert counters.stat().st_size == len(sound)
    assert node.claims_dir.stat().st_mode & 0o077 == 0


def test_a_prepared_claim_needs_no_api_server_and_a_new_one_says_so(node, cluster, allocate):
    old, new = allocate("a"), allocate("b")
    outcome = prepare(node, old)
    cluster.api_server.die()
    try:
        assert prepare(node, old) == outcome
        assert "no answer from the API server" in node.as_kubelet("Prepare", new, timeout=2).error
        unprepare(node, old)
        assert node.leftovers() == []
    finally:
        cluster.start_api_server()


def test_while_the_daemon_is_away_nothing_is_forgotten(node, allocate):
    claim = allocate("a")
    prepare(node, claim)
    node.crash()
    assert "no daemon at" in node.as_kubelet("Unprepare", claim, timeout=2).error
    with ThreadPoolExecutor() as pool:
        call = pool.submit(unprepare, node, claim)
        node.start()
        call.result()
    assert node.leftovers() == []


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"uid": "../../etc"}, "is not the UID of a claim"),
        ({"name": "a?watch=1"}, "is not the namespace and name"),
        ({"uid": "0000"}, "the claim is gone"),
    ],
)
def test_a_call_for_no_claim_is_refused(node, allocate, change, message):
    claim = {"metadata": allocate("a")["metadata"] | change}
    assert message in node.as_kubelet("Prepare", claim).error
    assert node.leftovers() == []
