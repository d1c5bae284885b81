"""The units of docs/recipes.md, under systemd itself: a user's manager in a sandbox."""

import contextlib
import json
import re
import shutil
import sys
import time
from pathlib import Path

import pytest

from harness import BIN, GiB, eventually
from harness.commands import program
from harness.recipes import examples
from harness.sandbox import Sandbox, SandboxHost

LOADING_S = 120
START_TIMEOUT_S = 3

# Loads until there is a file named "loaded" beside it.
VLLM = f"""#!{sys.executable} -IS
import http.server, os, socketserver
class Health(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200 if os.path.exists(os.path.dirname(__file__) + "/loaded") else 503)
        self.end_headers()
socketserver.TCPServer.allow_reuse_address = True
socketserver.TCPServer(("127.0.0.1", 8001), Health).serve_forever()
"""

# What Ollama's own unit has, less its user.
OLLAMA_UNIT = "[Service]\nExecStart=/usr/local/bin/ollama serve\nRestart=always\n"


class Systemd:
    """It knows only the units that a test adds. They reach the daemon of `host`."""

    def __init__(self, host, inside):
        self.inside = inside
        folder = inside.folder
        inside.env = host.env | {"HOME": str(folder), "XDG_RUNTIME_DIR": "/run/user"}
        inside.env["SYSTEMD_UNIT_PATH"] = str(folder / "units")
        inside.env["SYSTEMD_GENERATOR_PATH"] = str(folder / "none")
        inside.env["SYSTEMD_ENVIRONMENT_GENERATOR_PATH"] = str(folder / "none")
        inside.env.pop("DBUS_SESSION_BUS_ADDRESS", None)
        for target in ("default", "basic"):
            self.add(f"{target}.target", "[Unit]\n")
        self.add("service.d/log.conf", f"[Service]\nStandardOutput=append:{folder}/units.log\n")
        inside.write("units.log", "")
        inside.run("mkdir", "-p", "/run/systemd/system", "/run/user")
        inside.serve("systemd", "/lib/systemd/systemd", "--user", "--log-target=console")
        eventually(lambda: self.ctl("is-active", "default.target", status=None).returncode == 0)

    def add(self, name, text):
        self.inside.write(f"units/{name}", text.replace("/usr/bin/gpuadmit", f"{BIN}/gpuadmit"))

    def ctl(self, *words, **options):
        return self.inside.run("systemctl", "--user", *words, **options)

    def start(self, unit):
        return self.inside.spawn("systemctl", "--user", "start", unit)

    def show(self, unit, name):
        return self.ctl("show", "--value", "--property", name, unit).stdout.strip()


@pytest.fixture
def systemd(h100):
    with (
        contextlib.closing(Sandbox()) as sandbox,
        contextlib.closing(SandboxHost(sandbox)) as inside,
    ):
        try:
            yield Systemd(h100, inside)
        finally:
            print(inside.log_of("systemd")[-4000:], inside.log_of("units")[-8000:])


def test_a_unit_outwaits_its_start_timeout_and_is_active_once_its_engine_answers(h100, systemd):
    (text,) = examples()["systemd", "ini"]
    vllm = program(h100, "vllm", VLLM)
    systemd.add("chat.service", text.replace("/opt/vllm/bin/vllm", str(vllm)))
    systemd.add("chat.service.d/short.conf", f"[Service]\nTimeoutStartSec={START_TIMEOUT_S}\n")
    blocker = h100.grant("70GiB")
    start = systemd.start("chat")
    eventually(h100.waiters)
    eventually(lambda: systemd.show("chat", "StatusText").startswith("Waiting"))
    time.sleep(START_TIMEOUT_S + 2)  # that nothing happens in this time is what is tested

    h100.cli("release", blocker["id"])
    eventually(lambda: systemd.show("chat", "StatusText").startswith("Starting"))
    assert systemd.show("chat", "ActiveState") == "activating"
    vllm.with_name("loaded").touch()
    assert start.finish().returncode == 0
    assert systemd.show("chat", "NRestarts") == "0"
    (before,) = h100.grant_ids()
    assert before in systemd.show("chat", "StatusText")

    h100.waiter("70GiB")
    systemd.ctl("restart", "chat")
    (after,) = h100.grants()
    assert (after["label"], after["bytes"], len(h100.waiters())) == ("chat", 40 * GiB, 1)
    assert after["id"] != before

    systemd.ctl("stop", "chat")
    assert systemd.show("chat", "Result") == "success"


def test_ollama_takes_its_setting_and_answers_once_its_unit_is_active(
    h100, install, model, systemd
):
    ollama = shutil.which("ollama", path=install("ollama", "ollama=*=cpu*").env["PATH"])
    (text,) = examples()["Ollama", "ini"]
    systemd.add("ollama.service", OLLAMA_UNIT)
    systemd.add("ollama.service.d/override.conf", text.replace("/usr/local/bin/ollama", ollama))
    free = h100.device()["free_bytes"]
    assert systemd.start("ollama").finish(LOADING_S).returncode == 0

    def call(*command):
        done = systemd.inside.spawn(*command).finish(LOADING_S)
        assert done.returncode == 0, done.stderr
        return done.stdout

    # Its threads wait for each other by spinning, which takes minutes on a busy machine.
    recipe = f'FROM "{model}"\nPARAMETER num_thread 1\nPARAMETER num_ctx 512\n'
    call(ollama, "create", "small", "--file", h100.write("Modelfile", recipe))
    chat = (sys.executable, Path(__file__).with_name("chat.py"), 11434)
    assert "Paris" in json.loads(call(*chat, "What is the capital of France?"))["text"]
    (grant,) = h100.grants()
    assert (grant["label"], grant["gate"]) == ("ollama", "READY")
    overhead = re.search(r"OLLAMA_GPU_OVERHEAD:(\d+)", systemd.inside.log_of("units"))
    assert int(overhead[1]) == free - 24 * GiB

    systemd.ctl("stop", "ollama")
    assert systemd.show("ollama", "Result") == "success"
    eventually(lambda: not h100.grants())
