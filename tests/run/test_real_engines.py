"""The CPU builds of llama-server and PyTorch under `gpuadmit run`, on a simulated machine.

They are large, so these tests run only where GPUADMIT_TEST_ENGINES names an environment that has
them. docs/recipes.md says how to make one.
"""

import contextlib
import http.client
import json
import os
import shlex
import signal
from pathlib import Path

import pytest

from harness import H100_UUID, eventually, free_port
from harness.commands import dry_run
from harness.recipes import examples

ENGINES = os.environ.get("GPUADMIT_TEST_ENGINES")
pytestmark = pytest.mark.skipif(not ENGINES, reason="GPUADMIT_TEST_ENGINES is not set")


@pytest.fixture(autouse=True)
def engines_on_path(host):
    host.env["PATH"] = f"{Path(ENGINES).resolve()}/bin:{host.env['PATH']}"


def start_llama(host, name):
    port = free_port()
    (recipe,) = examples()["llama.cpp", "sh"]
    with (host.folder / name).open("w") as log:
        words = shlex.split(recipe.replace("8001", str(port)))
        return host.spawn(*words, cwd=host.folder, stdout=log, stderr=log), port


def test_two_llama_servers_pass_the_gate_serve_and_stop_cleanly(h100):
    h100.run("python", Path(__file__).with_name("tiny_gguf.py"), h100.folder / "model.gguf")
    servers = {name: start_llama(h100, name) for name in ("first.log", "second.log")}
    eventually(lambda: [grant["gate"] for grant in h100.grants()] == ["READY", "READY"], 90)
    for name, (process, port) in servers.items():
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            request = {"prompt": "Hello", "n_predict": 4, "grammar": "root ::= [a-z]{8}"}
            connection.request("POST", "/completion", json.dumps(request))
            assert json.load(connection.getresponse())["tokens_predicted"] == 4
        # As systemd would.
        os.killpg(process.pid, signal.SIGTERM)
        assert process.wait(30) == 0
        assert "second interrupt" not in (h100.folder / name).read_text()
    assert h100.grants() == []


def test_llama_servers_parser_reads_the_variable_and_accepts_one_value_for_each_gpu(host):
    host.start("8xh100")
    ours = dry_run(host, "--gpus", 2, "--", "llama-server")["environment"]["LLAMA_ARG_FIT_TARGET"]
    assert ours == "72888,72888"
    # Variables are parsed before flags.
    host.run("llama-server", "--version", env={"LLAMA_ARG_FIT_TARGET": ours})
    wrong = host.run("llama-server", "--version", env={"LLAMA_ARG_FIT_TARGET": "x"}, status=1)
    assert "LLAMA_ARG_FIT_TARGET" in wrong.stderr


def test_a_pytorch_script_trains_inside_a_grant(h100):
    training = """
weight = torch.zeros(1, requires_grad=True)
for _ in range(50):
    (weight - 3).square().backward()
    weight.data -= 0.2 * weight.grad
    weight.grad = None
print(round(weight.item(), 3), fraction, os.environ["CUDA_VISIBLE_DEVICES"])
"""
    h100.write("train.py", examples()["PyTorch", "python"][1] + training)
    done = h100.run("sh", "-c", examples()["PyTorch", "sh"][0], cwd=h100.folder)
    assert done.stdout == f"3.0 0.2525 {H100_UUID}\n"


def test_the_python_packages_recipe_runs_with_real_pytorch(h100):
    done = h100.run("python", "-c", examples()["PyTorch", "python"][0])
    assert done.stdout == "1000.0\n"
    assert "PyTorch sees no CUDA device" in done.stderr
    assert len(h100.events("GRANTED")) == 1
