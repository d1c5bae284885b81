"""The floor and the peers, started for one run, and the program that times calls to them."""

import contextlib
import json
import subprocess

from harness import BUILD, Host, eventually, free_port

PROGRAM = BUILD / "tests" / "gpuadmit-bench"
QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


@contextlib.contextmanager
def closed_quietly(host):
    """It does not print its daemon's log when it closes."""
    try:
        yield host
    finally:
        with contextlib.redirect_stdout(None):
            host.close()


def quiet_host():
    return closed_quietly(Host())


def measure(*words, lines=""):
    return json.loads(subprocess.check_output([PROGRAM, *map(str, words)], input=lines.encode()))


def await_calls(host, kind, address):
    eventually(lambda: not host.run(PROGRAM, "calls", kind, address, 1, 1, status=None).returncode)
    return address


def start_floor(host, kind):
    host.spawn(PROGRAM, "serve", kind, host.folder / kind, host.socket)
    return await_calls(host, kind, host.folder / kind)


def start_etcd(host):
    port = free_port()
    clients, peers = (f"http://127.0.0.1:{number}" for number in (port, free_port()))
    settings = {
        "data-dir": host.folder / "etcd",
        "listen-client-urls": clients,
        "advertise-client-urls": clients,
        "listen-peer-urls": peers,
        "initial-advertise-peer-urls": peers,
        "initial-cluster": f"default={peers}",
    }
    host.spawn("etcd", *(f"--{key}={value}" for key, value in settings.items()), **QUIET)
    return await_calls(host, "etcd", port)


def start_redis(host):
    """With its log on and no fsync before a reply, which is how the daemon stores a grant."""
    port = free_port()
    place = ["--bind", "127.0.0.1", "--port", port, "--dir", host.folder]
    host.spawn("redis-server", *place, "--save", "", "--appendonly", "yes", **QUIET)
    return await_calls(host, "redis", port)
