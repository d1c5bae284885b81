"""`gpuadmit serve` beside nginx and beside llama.cpp's router."""

import contextlib
import json
import os
import random
import re
import resource
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from servers import QUIET, quiet_host
from table import Scale, interleave, report, report_ratio

from harness import eventually, free_port
from harness.namespaces import loopback_only
from harness.paths import DEPS
from harness.served import Call, Served, resident_mib

LLAMA_SERVER = DEPS / "conda/llama.cpp/bin/llama-server"
MODEL = DEPS / "models/HuggingFaceTB/SmolLM2-135M-Instruct.gguf"
CHAT = {"model": "a", "messages": [{"role": "user", "content": "word " * 200}]}

# One worker, as `serve` has one thread. The engine is another nginx, which answers at once.
NGINX = """
daemon off; master_process off; pid NAME.pid; events {}
http {
  access_log off; keepalive_requests 100000000;
  client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .;
  scgi_temp_path .;
  upstream engine { server 127.0.0.1:ENGINE; keepalive 128; keepalive_requests 100000000; }
  server { listen 127.0.0.1:PORT; location / { ACTION } }
}
"""
ANSWER = f'return 200 "{"word " * 100}";'
FORWARD = """proxy_pass http://engine; proxy_http_version 1.1; proxy_set_header Connection "";
             proxy_buffering off;"""
WRK = f"""
wrk.method = "POST"
wrk.body = [==[{json.dumps(CHAT)}]==]
function done(all, latency)
  local failed = all.errors.status + all.errors.read + all.errors.write + all.errors.timeout
  print("RESULT", latency:percentile(50), all.requests / all.duration * 1e6, failed)
end
"""


def status_of(port, path="/health"):
    try:
        return Call(port, "GET", path, None, {}).reply().status
    except ConnectionError:
        return None


def nginx(host, name, action, engine=1):
    """A command, which takes its port as a further word."""
    text = NGINX.replace("NAME", name).replace("ENGINE", str(engine)).replace("ACTION", action)
    host.write(f"{name}.in", text)
    script = f'cd {host.folder}; sed "s/PORT/$0/" {name}.in >{name}.conf'
    return ["sh", "-c", f"{script}; exec nginx -p . -e stderr -c {name}.conf"]


def proxying(host, served, scale):
    served.start({"a": {"mem": "8GiB", "command": [*nginx(host, "engine", ANSWER), "{port}"]}})
    assert served.begin("a").reply().status == 200
    engine = int(re.search(r"listen [\d.]+:(\d+)", (host.folder / "engine.conf").read_text())[1])
    ports = {"direct": engine, "nginx": free_port(), "serve": served.port}
    host.spawn(*nginx(host, "proxy", FORWARD, engine), ports["nginx"], **QUIET)
    eventually(lambda: status_of(ports["nginx"]))
    script = host.write("post.lua", WRK)

    def load(port, connections):
        url = f"http://127.0.0.1:{port}/v1/chat/completions"
        printed = host.run("wrk", "-t1", f"-c{connections}", "-d1s", "-s", script, url).stdout
        median, rate, failed = map(float, printed.partition("RESULT")[2].split())
        assert failed == 0, printed
        return median if connections == 1 else rate

    rounds = 1 if scale.quick else 15
    times = interleave(rounds, **{name: partial(load, port, 1) for name, port in ports.items()})
    ours, theirs = (
        [
            max(through - direct, 1)
            for through, direct in zip(times[name], times["direct"], strict=True)
        ]
        for name in ("serve", "nginx")
    )
    report_ratio("Latency added by serve / by nginx", ours, theirs, "us", at_most=1.5)
    rates = interleave(
        rounds, **{name: partial(load, ports[name], 64) for name in ("serve", "nginx")}
    )
    report_ratio("Rate at 64 connections, serve / nginx", *rates.values(), "a second", at_least=0.7)


def streams(host, served, scale):
    count = scale.of(1000)
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    served.start({"a": "8GiB"}).ask("a")
    headers = {"stream": 0, "hold": "go", "poll": 0.5}
    calls = [served.call("POST", "/v1/x", json.dumps(CHAT), **headers) for _ in range(count)]
    responses = [call.connection.getresponse() for call in calls]
    assert {response.readline() for response in responses} == {b"data: first\n"}
    assert served.metric("requests_in_flight", "a") == count
    both = resident_mib(served.process.pid) + resident_mib(served.grant("a")["pid"])
    report(f"{count} open streams: serve and the model's keeper", [both], "MiB", at_most=100)
    served.touch("go")
    assert {response.read() for response in responses} == {b"data: last\n"}


def crowd(_host, served, scale):
    served.start(dict.fromkeys("abc", "50GiB"), turn="2s")
    count = scale.of(150)

    def work(client, hops):
        pick = random.Random(client)
        names = [pick.choice("abc") if hops else "abc"[client % 3] for _ in range(count)]
        return sum(served.ask(name, takes=0.05)["model"] == name for name in names)

    for hops, what in ((False, "each with its own"), (True, "each request to any")):
        before = len(served.journal())
        with ThreadPoolExecutor(64) as pool:
            answered = sum(pool.map(partial(work, hops=hops), range(64)))
        starts = sum(line.endswith("started") for line in served.journal()[before:])
        line = f"{answered} of {64 * count} answered, in {starts} swaps"
        print(f"{f'64 clients of three models, {what}':<52} {line}", flush=True)


def swaps(host, served, scale):
    for name in "ab":
        (host.folder / f"bin/{name}.gguf").symlink_to(MODEL)
    engine = [str(LLAMA_SERVER), "--ctx-size", "512", "--threads", "1"]
    commands = {name: [*engine, "-m", f"{host.folder}/bin/{name}.gguf"] for name in "ab"}
    served.start(
        {name: {"mem": "50GiB", "command": [*commands[name], "--port", "{port}"]} for name in "ab"}
    )
    router, own, running = free_port(), free_port(), []
    routing = ["--models-dir", host.folder / "bin", "--models-max", 1, "--port", router]
    host.spawn(*engine, *routing, **QUIET)
    eventually(lambda: status_of(router) == 200)

    def complete(port, name):
        body = json.dumps({"model": name, "prompt": "a", "max_tokens": 1})
        assert Call(port, "POST", "/v1/completions", body, {}).reply().json()["choices"]

    def by_hand(name):
        for process in running:
            process.terminate()
            os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
        running[:] = [host.spawn(*commands[name], "--port", own, **QUIET)]
        while status_of(own) != 200:
            time.sleep(0.003)
        complete(own, name)

    def timed(swap):
        times = []
        for name in "ab":
            time.sleep(0.5)
            began = time.perf_counter()
            swap(name)
            times.append((time.perf_counter() - began) * 1000)
        return sum(times) / 2

    ways = {
        "serve": partial(complete, served.port),
        "own": by_hand,
        "router": partial(complete, router),
    }
    for swap in ways.values():
        swap("b")
    times = interleave(scale.of(15), **{name: partial(timed, swap) for name, swap in ways.items()})
    ours = times["serve"]
    report_ratio("A swap / the engine's stop and start", ours, times["own"], "ms", at_most=1.1)
    report_ratio("A swap / one by llama.cpp's router", ours, times["router"], "ms", at_most=1)


def perform(measure, scale):
    with quiet_host() as host:
        served = Served(host.start("h100", interval="1s"))
        try:
            measure(host, served, scale)
        finally:
            with contextlib.redirect_stdout(None):
                served.close()


def compare(host, scale):
    perform(streams, scale)
    perform(crowd, scale)
    for name, can_run, installer in (
        (proxying, shutil.which("nginx") and shutil.which("wrk"), "scripts/bench"),
        (swaps, LLAMA_SERVER.exists() and MODEL.exists(), "scripts/test --real"),
    ):
        if not can_run:
            print(f"{name.__name__} is left out: {installer} installs what it needs", flush=True)
            continue
        # Other people's servers get a network that has nothing else.
        command = (sys.executable, __file__, name.__name__, int(scale.quick))
        assert host.spawn(*loopback_only(host), *command, stdout=None, stderr=None).wait() == 0


if __name__ == "__main__":
    perform({"proxying": proxying, "swaps": swaps}[sys.argv[1]], Scale(sys.argv[2] == "1"))
