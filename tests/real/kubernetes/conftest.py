"""Real etcd, API server, scheduler, kubelet and containerd. The GPUs are simulated."""

import contextlib
import itertools

import pytest

from harness.cluster import Cluster, Pods
from harness.cluster_nodes import BareNode
from harness.sandbox import Sandbox

numbers = itertools.count(2)


@pytest.fixture(scope="module")
def cluster():
    with contextlib.closing(Sandbox()) as sandbox, contextlib.closing(Cluster(sandbox)) as cluster:
        cluster.boot().install()
        yield cluster


@pytest.fixture
def pods(cluster):
    pods = Pods(cluster)
    yield pods
    pods.clear(force=True)


@pytest.fixture
def bare_node(cluster):
    """Adds a node that has a daemon and a plugin, but no kubelet."""
    with contextlib.ExitStack() as stack:

        def add(machine="h100", config=None):
            node = stack.enter_context(contextlib.closing(BareNode(cluster, f"n{next(numbers)}")))
            return node.start(machine, config).join().start_plugin()

        yield add
