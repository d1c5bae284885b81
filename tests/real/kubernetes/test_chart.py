"""The Helm chart, and the manifests of docs/kubernetes.md."""

import contextlib
import json
import re

import pytest

from harness import GiB, MiB, eventually
from harness.cluster import CHART, IMAGE, RESOURCES, Refused, claim_spec
from harness.cluster_nodes import RealNode
from harness.recipes import examples

ACCOUNT = "system:serviceaccount:gpuadmit:gpuadmit"


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"image": ""}, "set image to"),
        ({"enforce": "yes"}, "enforce"),
        ({"deamon": {}}, "deamon"),
        ({"plugin": {"cdiDir": "run/cdi"}}, "cdiDir"),
    ],
)
def test_a_bad_value_is_named(cluster, values, message):
    assert message in cluster.install(status=1, **values).stderr


def test_the_chart_passes_lint_and_has_the_programs_version(cluster):
    cluster.run("helm", "lint", "--strict", CHART, f"--set=image={IMAGE}")
    version = cluster.run("gpuadmit-kubelet-plugin", "--version").stdout.split()[1]
    assert (
        re.findall(r"^(?:appV|v)ersion: (.*)", (CHART / "Chart.yaml").read_text(), re.M)
        == [version] * 2
    )


def test_the_account_can_change_only_its_own_nodes_slices(cluster, bare_node):
    node, other = bare_node(), bare_node()
    (theirs,) = eventually(lambda: cluster.slices(other.name))
    as_node = f"--token={node.new_token().strip()}"
    foreign = {
        "apiVersion": "resource.k8s.io/v1",
        "kind": "ResourceSlice",
        "metadata": {"name": "x"},
    }
    foreign["spec"] = theirs["spec"] | {"nodeName": node.name, "driver": "example.com"}
    for words in (
        ["delete", "resourceslice", theirs["metadata"]["name"]],
        ["create", "--filename", cluster.write("slice.json", json.dumps(foreign))],
    ):
        assert "only its own slices" in cluster.kubectl(as_node, *words, status=1).stderr
    for words in (["list", "pods"], ["get", "secrets"], ["update", "resourceclaims"]):
        assert (
            cluster.kubectl("auth", "can-i", f"--as={ACCOUNT}", *words, status=1).stdout == "no\n"
        )


@pytest.mark.parametrize("several", [{"count": 2}, {"allocationMode": "All"}])
def test_a_request_for_several_gpus_is_denied(cluster, pods, several):
    exactly = {"deviceClassName": "gpuadmit"} | several
    for choice in ({"exactly": exactly}, {"firstAvailable": [{"name": "a"} | exactly]}):
        spec = {"devices": {"requests": [{"name": "gpu"} | choice]}}
        for collection, fields in [(pods.CLAIMS, spec), (pods.TEMPLATES, {"spec": spec})]:
            with pytest.raises(Refused, match="write one request for each"):
                cluster.create(collection, "a", spec=fields)
    theirs = {"name": "gpu", "exactly": exactly | {"deviceClassName": "example.com"}}
    assert cluster.create(pods.CLAIMS, "b", spec={"devices": {"requests": [theirs]}})
    assert cluster.create(pods.CLAIMS, "c", spec={})


def test_the_docs_deployment_runs_with_the_daemon_in_the_pod_and_outlasts_an_upgrade(cluster, pods):
    with contextlib.closing(RealNode(cluster, "n1")) as node:
        node.start("h100").join().stop()
        daemon = {"socketDir": str(node.socket.parent), "runtimeClassName": ""}
        daemon["extraArgs"] = ["--simulate=h100"]
        cluster.install(daemon=daemon, enforce=True)
        (manifest,) = examples("kubernetes")["A vLLM Deployment", "yaml"]
        # The engine's place is taken by a program that needs no GPU.
        command = f'image: {IMAGE}\n\\1command: [sh, -c, "sleep infinity | cuda-worker 1GiB"]'
        manifest = re.sub(r"image: .*\n( +)", command + "\n\\1", manifest)
        manifest = re.sub(r"( +)containers:", "\\1hostNetwork: true\n\\1containers:", manifest)
        cluster.kubectl("apply", "--filename", cluster.write("vllm.yaml", manifest))
        eventually(lambda: node.socket.exists() and not node.cli("grants", status=None).returncode)
        eventually(lambda: [grant["enforced"] for grant in node.grants()] == [True] * 2, 90)
        assert [grant["bytes"] for grant in node.grants()] == [19 * GiB] * 2
        ids, (old,) = node.grant_ids(), node.pids_in_chart("gpuadmit-kubelet-plugin")

        cluster.install(daemon=daemon | {"config": '[defaults]\nlimit = "64GiB"'})
        eventually(lambda: set(node.pids_in_chart("gpuadmit-kubelet-plugin")) - {old}, 90)
        eventually(lambda: not node.cli("grants", status=None).returncode)
        device = node.await_device(capacity_bytes=64 * GiB)
        cluster.await_published("n1", {device["uuid"]: device["grantable_bytes"] // MiB + 1024})
        assert node.grant_ids() == ids
        cluster.kubectl("delete", "deployment", "--all")
        eventually(lambda: not node.leftovers(), 90)
        pods.create("plain", claim_spec("4Gi"))
        pods.await_running("plain")
        assert node.grants()[0]["limit_bytes"] is None
        pods.clear()

        cluster.run("helm", "uninstall", "gpuadmit", "--namespace=gpuadmit")
        eventually(lambda: not cluster.get(f"{RESOURCES}/resourceslices")["items"], 90)
        cluster.install()
