"""What gpuadmit costs a real Kubernetes cluster."""

import copy
import itertools
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from footprint import idle_shares, resident_mib
from servers import closed_quietly
from table import interleave, report, report_ratio

from harness import eventually
from harness.cluster import RESOURCES, Cluster, Pods, claim_spec
from harness.cluster_nodes import RealNode
from harness.sandbox import Sandbox

names = (f"p{number}" for number in itertools.count())


def start_ms(node, pods, claim):
    """From its creation until its command has printed a line, and until it is shown as Running."""
    name = next(names)
    time.sleep(random.random())  # the kubelet looks at its containers once a second
    began = time.monotonic()
    pods.create(name, claim, "echo up; sleep infinity")
    logs = f"log/pods/default_{name}_*/main/*.log"
    times = []
    for has_come in (
        lambda: any(log.stat().st_size for log in node.folder.glob(logs)),
        lambda: pods.get(name)["status"]["phase"] == "Running",
    ):
        while not has_come():
            assert time.monotonic() - began < 60, pods.describe(name)
            time.sleep(0.01)
        times.append(1000 * (time.monotonic() - began))
    pods.clear()
    return times


def starts(node, pods, scale):
    claims = {"none": None, "claim": "10Gi"}
    claims["limit"] = claim_spec("10Gi", parameters={"enforce": True})
    measures = {name: lambda one=one: start_ms(node, pods, one) for name, one in claims.items()}
    times = interleave(scale.of(15), **measures)
    for rank, end in enumerate(("its command runs", "it is Running")):
        plain = [one[rank] for one in times["none"]]
        for name in ("claim", "limit"):
            above = [one[rank] for one in times[name]]
            report_ratio(f"Pod until {end}, {name} / none", above, plain, "ms", at_most=1.5)


def plugin_idle(node, pods, scale):
    (folder,) = node.pids_in_chart("gpuadmit-kubelet-plugin").values()
    for count in (0, scale.of(16)):
        for name in itertools.islice(names, count):
            pods.create(name, claim_spec("20Gi", parameters={"enforce": True}))
            pods.await_running(name)
        what = f"The plugin, idle with 8 GPUs and {count} claims"
        report(f"{what}, CPU", idle_shares([folder], scale), "% of a core", at_most=0.1)
        report(f"{what}, resident", [resident_mib([folder])], "MiB", at_most=30)
    pods.clear()


def add_copy(cluster, slices, name):
    cluster.add_node(name)
    for rank, one in enumerate(slices):
        spec = copy.deepcopy(one["spec"]) | {"nodeName": name}
        spec["pool"]["name"] = f"{name}/{spec['devices'][0]['name']}"
        cluster.create(f"{RESOURCES}/resourceslices", f"{name}-{rank}", spec=spec)


def pods_per_second(cluster, pods, count, claim):
    """The pods and their claims are all there before the scheduler may look."""
    cluster.scheduler.send_signal(signal.SIGSTOP)
    for name in itertools.islice(names, count):
        pods.create(name, claim)
        if claim:
            pods.claim_of(name)
    began = time.monotonic()
    cluster.scheduler.send_signal(signal.SIGCONT)
    unbound = f"{pods.PODS}?fieldSelector=spec.nodeName%3D&limit=1"
    eventually(lambda: not cluster.get(unbound)["items"], 600)
    rate = count / (time.monotonic() - began)
    pods.clear(force=True)
    return rate


def scheduling(cluster, pods, slices, scale):
    made = 0
    for nodes in (scale.of(100), scale.of(1000)):
        with ThreadPoolExecutor(4) as pool:
            new = (f"copy{number}" for number in range(made, nodes))
            list(pool.map(lambda name: add_copy(cluster, slices, name), new))
        made = nodes
        rates = interleave(
            scale.of(3),
            none=lambda: pods_per_second(cluster, pods, scale.of(100), None),
            claim=lambda: pods_per_second(cluster, pods, scale.of(100), "10Gi"),
        )
        for name, values in rates.items():
            report(f"Scheduling on {nodes:,} nodes of 8 GPUs, {name}", values, "pods/s")


def costs(_host, scale):
    try:
        with closed_quietly(Sandbox()) as sandbox, closed_quietly(Cluster(sandbox)) as cluster:
            pods = Pods(cluster.boot())
            with closed_quietly(RealNode(cluster, "n1")) as node:
                node.start("8xh100", interval="1s").join().use_hosts_daemon()
                eventually(lambda: len(cluster.slices("n1")) == 8)
                slices = cluster.slices("n1")
                starts(node, pods, scale)
                plugin_idle(node, pods, scale)
            cluster.call("DELETE", "/api/v1/nodes/n1")
            scheduling(cluster, pods, slices, scale)
    except pytest.skip.Exception as reason:
        print(f"Kubernetes is left out: {reason}")
