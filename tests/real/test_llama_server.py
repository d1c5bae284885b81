"""llama-server with a real model under `gpuadmit run`, asked by the official OpenAI client."""

import json
import os
import shlex
import signal
import sys
from pathlib import Path

import pytest

from harness import H100_GRANTABLE, GiB, eventually
from harness.commands import dry_run
from harness.recipes import examples

LOADING_S = 120


@pytest.fixture(autouse=True)
def llama_cpp(host, install):
    install("llama.cpp", "llama.cpp=*=cpu*")
    # Its threads wait for each other by spinning, which takes minutes on a busy machine.
    host.env["LLAMA_ARG_THREADS"] = "1"


class Server:
    """A `gpuadmit run` of llama-server, in a folder that has model.gguf."""

    def __init__(self, host, offline, port, command):
        self.host, self.offline, self.port = host, offline, port
        self.log = host.folder / f"{port}.log"
        with self.log.open("w") as log:
            words = shlex.split(command)
            self.process = host.spawn(*offline, *words, cwd=host.folder, stdout=log, stderr=log)

    def ask(self, question):
        """Its answer, or None if nothing listens on its port."""
        chat = (sys.executable, Path(__file__).with_name("chat.py"), self.port, question)
        done = self.host.spawn(*self.offline, *chat).finish(LOADING_S)
        assert done.returncode == 0, done.stderr + self.log.read_text()
        print(self.port, question, done.stdout)
        return json.loads(done.stdout)

    def stop(self):
        # As systemd would, which signals every process of a service.
        os.killpg(self.process.pid, signal.SIGTERM)
        assert self.process.wait(30) == 0, self.log.read_text()
        assert "second interrupt" not in self.log.read_text()


@pytest.fixture
def serve(h100, offline, model):
    (h100.folder / "model.gguf").symlink_to(model)
    return lambda port, command: Server(h100, offline, port, command)


def test_two_servers_that_do_not_fit_together_take_turns_and_both_answer(h100, serve):
    assert 50 * GiB < H100_GRANTABLE < 2 * 50 * GiB

    def start(name, port):
        engine = f"llama-server -m model.gguf --alias {name} --port {port} --ctx-size 512"
        return serve(port, f"gpuadmit run --mem 50GiB --label {name} -- {engine}")

    def await_turn(serving, waiting):
        def has_come():
            listed = h100.json("grants")
            grants = [(grant["label"], grant["gate"]) for grant in listed["grants"]]
            waiters = [waiter["label"] for waiter in listed["waiters"]]
            return (grants, waiters) == ([(serving, "READY")], waiting)

        eventually(has_come, LOADING_S)

    def answers(server, name, country, capital):
        answer = server.ask(f"What is the capital of {country}?")
        return answer["model"] == name and capital in answer["text"]

    first = start("first", 8001)
    await_turn("first", [])
    second = start("second", 8002)
    await_turn("first", ["second"])
    assert answers(first, "first", "France", "Paris")
    assert second.ask("Are you there?") is None

    first.stop()
    await_turn("second", [])
    first = start("first", 8001)
    await_turn("second", ["first"])
    assert answers(second, "second", "Italy", "Rome")
    assert first.ask("Are you there?") is None

    second.stop()
    await_turn("first", [])
    assert answers(first, "first", "Japan", "Tokyo")
    first.stop()

    assert h100.json("grants") == {"grants": [], "waiters": []}
    kinds = ("GRANTED", "ENDED")
    turns = [(one["kind"], one["subject"]["name"]) for one in h100.events() if one["kind"] in kinds]
    assert turns == [(kind, name) for name in ("first", "second", "first") for kind in kinds]


def test_two_servers_of_the_recipe_pass_the_gate_and_serve_side_by_side(h100, serve):
    (recipe,) = examples()["llama.cpp", "sh"]
    servers = [serve(port, recipe.replace("8001", str(port))) for port in (8001, 8002)]
    eventually(lambda: [grant["gate"] for grant in h100.grants()] == ["READY"] * 2, LOADING_S)
    for server in servers:
        assert "Paris" in server.ask("What is the capital of France?")["text"]
        server.stop()
    assert h100.grants() == []


def test_it_answers_undisturbed_with_the_limit_loaded(h100, serve):
    server = serve(
        8001, "gpuadmit run --enforce --mem 8GiB -- llama-server -m model.gguf --port 8001"
    )
    eventually(lambda: "listening" in server.log.read_text(), LOADING_S)
    (grant,) = h100.grants()
    children = Path(f"/proc/{grant['pid']}/task/{grant['pid']}/children").read_text()
    assert "libgpuadmit-limit" in Path(f"/proc/{int(children)}/maps").read_text()
    assert (grant["gate"], grant["limit_bytes"]) == ("NONE", 8 * GiB)
    assert "Paris" in server.ask("What is the capital of France?")["text"]
    server.stop()


def test_the_gate_finds_it_behind_a_prefix_and_any_launcher(h100, serve):
    engine = "setarch -R llama-server -m model.gguf --port 8001 --api_prefix /llm"
    server = serve(8001, f"gpuadmit run --mem 8GiB -- {engine}")
    eventually(lambda: [grant["gate"] for grant in h100.grants()] == ["READY"], LOADING_S)
    server.stop()


def test_its_parser_reads_the_variable_and_accepts_one_value_for_each_gpu(host, offline):
    host.start("8xh100")
    ours = dry_run(host, "--gpus", 2, "--", "llama-server")["environment"]["LLAMA_ARG_FIT_TARGET"]
    assert ours == "72888,72888"
    # Variables are parsed before flags.
    version = (*offline, "llama-server", "--version")
    host.run(*version, env={"LLAMA_ARG_FIT_TARGET": ours})
    wrong = host.run(*version, env={"LLAMA_ARG_FIT_TARGET": "x"}, status=1)
    assert "LLAMA_ARG_FIT_TARGET" in wrong.stderr
