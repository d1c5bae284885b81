"""A running `gpuadmit serve`, whose engines are harness/model_server.py."""

import http.client
import json
import signal
import socket
import sys
from dataclasses import dataclass
from pathlib import Path

from harness.commands import program
from harness.processes import PATIENCE_S, eventually, free_port, pids_with

STAND_IN = Path(__file__).with_name("model_server.py")
COMMANDS = {"plain": [], "vllm": ["serve", "weights"], "sglang": ["serve"]}


def toml(keys):
    def value(one):
        if isinstance(one, dict):
            return "{" + ", ".join(f"{key} = {value(item)}" for key, item in one.items()) + "}"
        return json.dumps(one, ensure_ascii=False)

    return "".join(f"{key} = {value(one)}\n" for key, one in keys.items())


@dataclass
class Reply:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @classmethod
    def of(cls, response):
        return cls(response.status, response.headers, response.read())

    def json(self):
        assert self.status == 200, self.body
        return json.loads(self.body)

    def error(self, status, code):
        """The message of an error that must be this one, in OpenAI's shape."""
        assert self.status == status, self.body
        error = json.loads(self.body)["error"]
        assert set(error) == {"message", "type", "param", "code"}
        assert error["code"] == code, error
        return error["message"]


class Call:
    """A request that has been sent."""

    def __init__(self, port, method, path, body, headers):
        self.connection = http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE_S)
        self.connection.request(method, path, body, headers)

    def reply(self):
        try:
            return Reply.of(self.connection.getresponse())
        finally:
            self.connection.close()


class Served:
    def __init__(self, host):
        self.host, self.port, self.process = host, free_port(), None
        self.file, self.log_file = host.write("models.toml", ""), host.write("serve.log", "")
        self.journal_file = host.write("journal", "")
        self.key = {}
        for kind in COMMANDS:
            program(host, kind, f"#!{sys.executable} -IS\n{STAND_IN.read_text()}")

    def write(self, models, **settings):
        """Each model is a size, or a table in which `kind` chooses the stand-in."""
        text = toml({"listen": f"127.0.0.1:{self.port}"} | settings)
        for name, given in models.items():
            keys = {"mem": given} if isinstance(given, str) else dict(given)
            kind = keys.pop("kind", "plain")
            command = [str(self.host.folder / "bin" / kind), *COMMANDS[kind], "--port", "{port}"]
            keys["command"] = keys.get("command", command) + keys.pop("flags", [])
            keys["env"] = {"NAME": name, "FOLDER": str(self.host.folder)} | keys.get("env", {})
            text += f"[models.{json.dumps(name, ensure_ascii=False)}]\n{toml(keys)}"
        self.file.write_text(text)

    def start(self, models, prefix=(), **settings):
        self.write(models, **settings)
        starts = self.log().count("gpuadmit: serving")
        with self.log_file.open("a") as log:
            command = (*prefix, "gpuadmit", "serve", self.file)
            self.process = self.host.spawn(*command, stdout=log, stderr=log)
        eventually(lambda: self.log().count("gpuadmit: serving") > starts or self.process.poll())
        assert self.process.poll() is None, self.log()
        return self

    def reload(self, models, **settings):
        self.write(models, **settings)
        starts = self.log().count("gpuadmit: serving")
        self.process.send_signal(signal.SIGHUP)
        eventually(lambda: self.log().count("gpuadmit: serving") > starts)

    def close(self):
        """Fails if it has died, or an engine was ever without its memory."""
        try:
            if self.process and self.process.returncode is None:
                assert self.process.poll() is None
                self.process.die()
            eventually(lambda: not self.engines())
            for fault in ("found no memory", "without its grant", "in its sleep"):
                assert fault not in self.journal_file.read_text()
            assert "Sanitizer" not in self.log()
            assert "runtime error" not in self.log()
        finally:
            print(self.log()[-8000:])

    def engines(self):
        """The pids of the keepers and of all below them."""
        return pids_with(f"FOLDER={self.host.folder}")

    def log(self):
        return self.log_file.read_text()

    def journal(self):
        return self.journal_file.read_text().splitlines()

    def await_entry(self, entry, times=1):
        eventually(lambda: self.journal().count(entry) >= times)

    def touch(self, name):
        """Gives an engine the fault NAME.FAULT, or lets go of the requests that it holds."""
        return self.host.write(name, "")

    def call(self, method, path, body=None, **headers):
        named = {name.replace("_", "-"): str(value) for name, value in headers.items()}
        return Call(self.port, method, path, body, self.key | named)

    def get(self, path, **headers):
        return self.call("GET", path, **headers).reply()

    def post(self, body, path="/v1/chat/completions", **headers):
        return self.call("POST", path, body, **headers).reply()

    def begin(self, model, **headers):
        return self.call("POST", "/v1/chat/completions", json.dumps({"model": model}), **headers)

    def ask(self, model, **headers):
        """What the engine saw of a request that must succeed."""
        return self.begin(model, **headers).reply().json()

    def hold(self, model, until="go"):
        """A request that is in flight until that file is touched."""
        held = self.journal().count(f"{model} holds")
        call = self.begin(model, hold=until)
        self.await_entry(f"{model} holds", held + 1)
        return call

    def connect(self, data=b""):
        connection = socket.create_connection(("127.0.0.1", self.port), PATIENCE_S)
        connection.sendall(data)
        return connection

    def states(self):
        return {model["id"]: model["state"] for model in self.get("/v1/models").json()["data"]}

    def await_states(self, **expected):
        eventually(lambda: expected.items() <= self.states().items())

    def metric(self, name, model=None, **labels):
        pairs = ",".join(f'{key}="{value}"' for key, value in ({"model": model} | labels).items())
        start = f"gpuadmit_serve_{name}{{{pairs}}} " if model else f"gpuadmit_serve_{name} "
        lines = self.get("/metrics").body.decode().splitlines()
        [value] = [line.removeprefix(start) for line in lines if line.startswith(start)]
        return float(value)

    def await_waiting(self, model, count):
        eventually(lambda: self.metric("requests_waiting", model) == count)

    def grant(self, model):
        [grant] = [one for one in self.host.grants() if one["label"] == model]
        return grant

    def await_idle(self, *models):
        eventually(lambda: all(self.grant(model)["idle"] for model in models))


def reply_on(connection, method="POST"):
    response = http.client.HTTPResponse(connection, method=method)
    response.begin()
    return Reply.of(response)


def resident_mib(pid):
    """The most that the process has ever had."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024
