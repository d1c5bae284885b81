"""`gpuadmit run` belongs inside a container, as its entry point."""

import json
import os
import shlex
import signal

import pytest

from harness import BIN, H100_UUID, eventually
from harness.commands import Health, dry_run, refused
from harness.namespaces import in_container
from harness.processes import children_of

COMMAND = ["--", "/bin/sh", "-c", "echo $PPID $CUDA_VISIBLE_DEVICES; read line; exit 5"]


def start_inside(host, *words, files=None):
    mounts = {BIN / "gpuadmit": "/gpuadmit", host.folder: "/run/gpuadmit"}
    container = in_container(host, mounts, "/gpuadmit", files)
    env = {"GPUADMIT_SOCKET": "/run/gpuadmit/socket"}
    return host.spawn(*container, "run", "--mem", "8GiB", *words, env=env)


def test_wrapping_a_container_engine_is_refused_with_the_recipe(h100):
    for line in [
        "docker run --gpus all image",
        "sudo -E /usr/bin/docker container run image",
        "podman run image",
        "docker compose up",
        "env A=b docker exec name command",
        "sh -c 'cd /srv && docker run image'",
    ]:
        message = refused(h100, "--", *shlex.split(line))
        assert "charged twice" in message
        assert f"-v {h100.folder}:{h100.folder} -e GPUADMIT_SOCKET={h100.socket}" in message
        assert f"-v {BIN}/gpuadmit:/gpuadmit:ro --entrypoint /gpuadmit" in message
        assert "IMAGE run --mem 8192MiB -- COMMAND" in message


def test_a_command_that_only_mentions_docker_is_not_refused(h100):
    for command in (["echo", "docker", "run"], ["uv", "run", "train.py", "docker"]):
        assert dry_run(h100, "--", *command)["command"] == command


def test_the_one_file_is_an_entry_point_in_a_root_without_a_c_library(h100):
    process = start_inside(h100, *COMMAND)
    keeper, gpus = process.line().split()
    assert (int(keeper) < 20, gpus) == (True, H100_UUID)
    assert len(h100.grants()) == 1
    done = process.finish()
    assert (done.returncode, done.stderr) == (5, "")
    assert h100.grants() == []


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_stopping_the_container_ends_the_command_and_the_grant(h100, number):
    process = start_inside(h100, *COMMAND)
    process.line()
    (first,) = children_of(process.pid)
    os.kill(first, number)
    status = process.wait(30)
    assert number == signal.SIGKILL or status == 128 + signal.SIGTERM
    eventually(lambda: h100.grants() == [])


@pytest.mark.parametrize("name", ["127.0.0.1", "localhost", "engine"])
def test_readiness_needs_nothing_from_the_images_c_library(h100, name):
    # The only source that this image names is a module that a static program could not load.
    files = {"etc/hosts": "127.0.0.1 engine\n", "etc/nsswitch.conf": "hosts: myhostname\n"}
    with Health(status=200) as health:
        url = f"http://{name}:{health.port}/"
        process = start_inside(h100, "--ready-url", url, *COMMAND, files=files)
        process.line()
        eventually(lambda: h100.grants()[0]["gate"] == "READY")


def second_daemon(host):
    """Device files count only for a daemon that takes its driver for real. Gives its folder."""
    folder = host.folder / "second"
    folder.mkdir()
    places = [
        "--config",
        host.config,
        "--socket",
        folder / "socket",
        "--state-dir",
        folder / "state",
    ]
    host.spawn("gpuadmit-sim", "exec", "gpuadmitd", *places)
    host.await_serving("--socket", folder / "socket")
    return folder


def test_a_container_with_some_of_the_gpus_gets_one_of_those(host):
    folder = second_daemon(host.start("8xh100"))
    records = host.records("--socket", folder / "socket")
    files = {f"dev/nvidia{records[ordinal]['facts']['minor_number']}": "" for ordinal in (3, 6)}
    container = in_container(
        host, {BIN / "gpuadmit": "/gpuadmit", folder: "/run"}, "/gpuadmit", files
    )

    def launch(*command, **env):
        words = ["run", "--socket", "/run/socket", "--json", "--dry-run", "--mem", "8GiB", "--"]
        found = json.loads(host.run(*container, *words, *command, env=env).stdout)
        return found["grant"]["devices"][0]["device_ordinal"], found["environment"][
            "CUDA_VISIBLE_DEVICES"
        ]

    assert launch("true") == (3, records[3]["uuid"])
    assert launch("vllm", CUDA_VISIBLE_DEVICES="1") == (6, "1")


def test_a_container_is_granted_only_the_mig_instance_that_it_has_the_file_for(host):
    folder = second_daemon(host.start("mig"))
    own = host.records("--socket", folder / "socket")[5]
    paths = (
        f"/dev/nvidia{own['facts']['minor_number']}",
        own["facts"]["mig_instance"]["access_file"],
    )
    mounts = {BIN / "gpuadmit": "/gpuadmit", folder: "/run"}
    container = in_container(host, mounts, "/gpuadmit", {path[1:]: "" for path in paths})
    words = ["run", "--socket", "/run/socket", "--json", "--dry-run", "--mem", "1GiB", "--", "vllm"]
    for env in ({}, {"CUDA_VISIBLE_DEVICES": "0"}):
        done = host.run(*container, *words, env=env)
        assert json.loads(done.stdout)["environment"]["CUDA_VISIBLE_DEVICES"] == own["uuid"]
