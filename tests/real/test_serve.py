"""Real llama-servers behind `gpuadmit serve`, asked by the official OpenAI client."""

import json
import sys
from pathlib import Path

import pytest

from harness import eventually
from harness.commands import is_silent, run
from harness.served import Served

LOADING_S = 120
FRANCE, ITALY = (f"What is the capital of {country}?" for country in ("France", "Italy"))


class Client:
    def __init__(self, host, offline, port, key):
        script = Path(__file__).with_name("openai_calls.py")
        self.process = host.spawn(*offline, sys.executable, script, port, key)

    def begin(self, *call):
        self.process.tell(json.dumps(call))

    def result(self):
        return json.loads(self.process.line(timeout=LOADING_S))

    def __call__(self, *call):
        self.begin(*call)
        return self.result()


@pytest.fixture
def served(h100, offline, install, model):
    install("llama.cpp", "llama.cpp=*=cpu*")
    served = Served(h100)
    h100.write("keys.txt", "right\n")

    def engine(weights, *flags):
        # Its threads wait for each other by spinning, which takes minutes on a busy machine.
        words = ["llama-server", "-m", str(weights), "-c", "512", "--threads", "1", *flags]
        return {"mem": "30GiB", "command": [*words, "--port", "{port}"]}

    models = {
        "chat": engine(model),
        "other": engine(model),
        "embed": engine(model, "--embeddings", "--pooling", "mean"),
        "broken": engine("missing.gguf"),
    }
    yield served.start(models, offline, api_key_file="keys.txt")
    served.close()


def test_three_models_and_a_batch_job_share_a_gpu_with_room_for_two(h100, offline, served):
    client = Client(h100, offline, served.port, "right")

    def loaded():
        return [name for name, state in client("states").items() if state == "ready"]

    assert loaded() == []
    for _ in range(10):
        assert "Paris" in client("chat", "chat", FRANCE)
    pieces = client("stream", "other", ITALY)
    assert len(pieces) > 2
    assert "Rome" in "".join(pieces)
    assert loaded() == ["chat", "other"]

    served.await_idle("chat", "other")
    first, same, different = client("embed", "embed", "a cat", "a cat", "tax law")
    assert len(first) == 576
    assert first == pytest.approx(same, abs=1e-3)
    assert first != pytest.approx(different, abs=1e-3)
    assert loaded() == ["chat", "embed"]

    job = run(h100, "--label", "batch", "--", "sh", "-c", "echo running; read done", mem="70GiB")
    assert job.line() == "running"
    assert [grant["label"] for grant in h100.grants()] == ["batch"]
    client.begin("chat", "other", FRANCE)
    eventually(lambda: [waiter["label"] for waiter in h100.waiters()] == ["other"])
    assert is_silent(client.process)
    job.tell("")
    assert "Paris" in client.result()

    served.process.terminate()
    assert served.process.wait(30) == 0
    assert (h100.grants(), served.engines()) == ([], [])


def test_the_client_understands_the_errors(h100, offline, served):
    assert Client(h100, offline, served.port, "wrong")("states")["error"] == "AuthenticationError"
    client = Client(h100, offline, served.port, "right")
    assert client("chat", "gpt-4", FRANCE) == {
        "error": "NotFoundError",
        "message": 'there is no model "gpt-4"; there are: chat, other, embed, broken',
    }
    failed = client("chat", "broken", FRANCE)
    assert failed["error"] == "InternalServerError"
    assert "missing.gguf" in failed["message"]
