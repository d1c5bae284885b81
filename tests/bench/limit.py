"""What the limit costs a program, and what it saves at the start gate."""

import re
import subprocess
import sys
import time
from functools import partial

from table import interleave, report, report_ratio

from harness import eventually, free_port
from harness.commands import program, run
from harness.limit import LINKED, Job

# It loads for two seconds, and then serves its health route.
ENGINE = f"""#!{sys.executable} -IS
import socket, sys, time
time.sleep(2)
server = socket.create_server(("127.0.0.1", int(sys.argv[3])))
print("ready", flush=True)
while True:
    with server.accept()[0] as caller:
        caller.recv(4096)
        caller.sendall(b"HTTP/1.0 200 OK\\r\\n\\r\\n")
"""


def allocations(scale, envs):
    def pair(env):
        return [float(one) for one in subprocess.check_output([LINKED, "time"], env=env).split()]

    results = interleave(scale.of(31), **{name: partial(pair, env) for name, env in envs.items()})
    gains = [ours[0] - bare[0] for ours, bare in zip(*results.values(), strict=True)]
    calls = [call for _, call in results["bare"]]
    report_ratio(
        "An allocation and its free gain / trivial system calls", gains, calls, "ns", at_most=5
    )
    quiet = subprocess.run([LINKED, "quiet"], env=envs["limited"], capture_output=True).stdout
    print(f"{'They make no system call of ours':<52} {'met' if quiet else 'MISSED'}")


def start(scale, envs):
    def python(env):
        began = time.perf_counter()
        subprocess.run([sys.executable, "-c", "pass"], env=env, check=True)
        return (time.perf_counter() - began) * 1000

    results = interleave(
        scale.of(301), **{name: partial(python, env) for name, env in envs.items()}
    )
    report_ratio("python3 -c pass, limited / bare", *results.values(), "ms", at_most=1.1)


def memory(host, scale, envs):
    def resident(env):
        process = host.spawn(LINKED, "steps", env=env)
        process.line()
        assert all(process.ask(512) == "ok" for _ in range(1000))
        with open(f"/proc/{process.pid}/smaps_rollup") as file:
            kib = int(re.search(r"Rss:\s+(\d+)", file.read())[1])
        host.end(process)
        return kib

    results = interleave(
        scale.of(31), **{name: partial(resident, env) for name, env in envs.items()}
    )
    gains = [ours - bare for ours, bare in zip(*results.values(), strict=True)]
    report("Resident memory gained, with 1,000 allocations", gains, "KiB", at_most=1024)


def engines(host, scale):
    vllm = program(host, "vllm", ENGINE)

    def until_ready(count, *words):
        began = time.perf_counter()
        command = [*words, "--", vllm, "serve", "--port"]
        servers = [run(host, *command, free_port(), mem="8GiB") for _ in range(count)]
        assert [server.line() for server in servers] == ["ready"] * count
        elapsed = time.perf_counter() - began
        for server in servers:
            host.end(server)
        eventually(lambda: len(host.grants()) == 1)
        return elapsed

    one, enforced = partial(until_ready, 1), partial(until_ready, 4, "--enforce")
    results = interleave(scale.of(5), one=one, enforced=enforced, gated=partial(until_ready, 4))
    what = "Four engines ready with --enforce / one"
    report_ratio(what, results["enforced"], results["one"], "s", at_most=1.3)
    report_ratio("Four engines ready through the gate / one", results["gated"], results["one"], "s")


def costs(host, scale):
    limited = Job(host.start("h100", interval="1s")).env
    ours = ("LD_PRELOAD", "GPUADMIT_LIMIT")
    envs = {"limited": limited, "bare": {k: v for k, v in limited.items() if k not in ours}}
    allocations(scale, envs)
    start(scale, envs)
    memory(host, scale, envs)
    engines(host, scale)
