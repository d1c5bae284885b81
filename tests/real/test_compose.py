"""The Compose file of docs/recipes.md, as Compose reads it. No Docker daemon is needed."""

import json
import os
import signal

import pytest

from harness import BIN, GiB, eventually
from harness.commands import program
from harness.namespaces import in_container
from harness.recipes import examples
from harness.sandbox import children_of

# Takes until its input ends to shut down.
SERVER = """#!/bin/sh
trap 'echo stopping; read line; exit 0' TERM
echo "$*"
read line
"""


@pytest.fixture
def service(h100, install, offline):
    install("docker-compose", "docker-compose")
    file = h100.write("chat/compose.yaml", examples()["Docker Compose", "yaml"][0])
    env = {"DOCKER_CONFIG": str(h100.folder), "DOCKER_HOST": f"unix://{h100.folder}/no-daemon"}
    done = h100.run(*offline, "docker-compose", "-f", file, "config", "--format", "json", env=env)
    assert done.stderr == ""
    return json.loads(done.stdout)["services"]["chat"]


def test_it_asks_for_all_gpus_and_for_time_to_stop(service):
    (gpus,) = service["deploy"]["resources"]["reservations"]["devices"]
    assert gpus == {"driver": "nvidia", "count": -1, "capabilities": ["gpu"]}
    assert service["stop_grace_period"] == "1m0s"


@pytest.mark.parametrize("stops_in_time", [True, False])
def test_its_container_holds_a_grant_until_it_has_stopped(h100, offline, service, stops_in_time):
    sources = {"/run/gpuadmit": h100.folder / "run", "/usr/bin/gpuadmit": BIN / "gpuadmit"}
    sources["/run/gpuadmit"].mkdir()
    os.link(h100.socket, h100.folder / "run/gpuadmit.sock")
    mounts = {sources[volume["source"]]: volume["target"] for volume in service["volumes"]}
    mounts[program(h100, "vllm", SERVER)] = "/bin/vllm"
    entry_point, *words = service["entrypoint"] + service["command"]
    start = in_container(h100, mounts, entry_point, has_proc=True)
    container = h100.spawn(*offline, *start, *words, env={"GPUADMIT_SOCKET": ""})
    assert container.line() == "serve Qwen/Qwen3-8B --port 8001 --gpu-memory-utilization 0.5051"

    # Docker signals only the container's first process.
    (first,) = children_of(container.pid)
    os.kill(first, signal.SIGTERM)
    assert container.line() == "stopping"
    assert [(grant["label"], grant["bytes"]) for grant in h100.grants()] == [("chat", 40 * GiB)]
    if stops_in_time:
        assert container.finish().returncode == 0
    else:
        os.kill(first, signal.SIGKILL)
    eventually(lambda: not h100.grants())
