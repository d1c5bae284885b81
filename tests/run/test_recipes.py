"""The examples in docs/recipes.md, run against stand-ins for the engines."""

import os
import re
import shlex
import shutil
import signal
import sys

import pytest

from harness import BIN, H100_UUID, H100_VISIBLE, GiB, eventually
from harness.commands import Health, program
from harness.limit import LIBRARY
from harness.namespaces import in_container
from harness.recipes import examples

STAND_IN = '#!/bin/sh\necho "${0##*/} $* |" $LLAMA_ARG_FIT_TARGET $XLA_CLIENT_MEM_FRACTION\n'

# What the stand-ins print for each block of a section.
SHELL = {
    "vLLM": [
        [
            "vllm serve Qwen/Qwen3-0.6B --port 8002 --gpu-memory-utilization 0.101 |",
            "vllm serve Qwen/Qwen3-8B --port 8001 --gpu-memory-utilization 0.5051 |",
        ],
        [
            "vllm serve Qwen/Qwen3-32B --tensor-parallel-size 2 --port 8001"
            " --gpu-memory-utilization 0.884 |"
        ],
    ],
    "SGLang": [
        [
            "python -m sglang.launch_server --model-path Qwen/Qwen3-8B --port 8001"
            " --mem-fraction-static 0.4041 |"
        ]
    ],
    "llama.cpp": [["llama-server -m model.gguf --port 8001 | 68792"]],
    "PyTorch": [["python train.py | 0.2525"]],
    "torchrun": [["torchrun --standalone --nproc-per-node 2 train.py | 0.7577"]],
    "JAX and other commands": [
        ["python train_jax.py | 0.2525", "server --cache-mib 8192 | 0.101"],
        ["vllm serve Qwen/Qwen3-0.6B --port 8001 --gpu-memory-utilization 0.101 |"],
    ],
}

# Enough of PyTorch for the examples, with the H100 as its one GPU.
TORCH = f"""
import contextlib
from types import SimpleNamespace as Thing
cuda = Thing(
    is_initialized=lambda: False, is_available=lambda: True, init=lambda: None,
    device_count=lambda: 1, set_device=lambda index: None, device=contextlib.nullcontext,
    get_device_properties=lambda index: Thing(uuid="{H100_UUID[4:]}", total_memory={H100_VISIBLE}),
    set_per_process_memory_fraction=lambda share, index: print(f"cap {{share:.4f}} on {{index}}"),
)
def ones(count, device):
    return Thing(sum=lambda: Thing(item=lambda: f"{{count}} on {{device}}"))
"""


@pytest.fixture
def ports():
    """The port of a health route of the test's own, for each port in the examples."""
    with Health() as first, Health() as second:
        yield {"8001": str(first.port), "8002": str(second.port)}


def with_ports(text, ports):
    return re.sub("800[12]", lambda found: ports[found[0]], text)


def test_every_example_has_a_test():
    others = {("PyTorch", "python"), ("Docker", "sh"), ("systemd", "ini")}
    in_real = {("Ollama", "ini"), ("Jupyter", "json"), ("Docker Compose", "yaml")}
    assert set(examples()) == {(heading, "sh") for heading in SHELL} | others | in_real


@pytest.mark.parametrize("heading", SHELL)
def test_a_shell_example_starts_its_engine_inside_the_grant(host, ports, heading):
    host.start("8xh100")
    for name in ("vllm", "python", "llama-server", "server", "torchrun"):
        folder = program(host, name, STAND_IN).parent
    env = {"PATH": f"{folder}:{host.env['PATH']}"}
    for script, expected in zip(examples()[heading, "sh"], SHELL[heading], strict=True):
        done = host.run("bash", "-ec", with_ports(script, ports), cwd=folder, env=env)
        assert sorted(done.stdout.splitlines()) == [with_ports(line, ports) for line in expected]


def test_the_slurm_job_takes_its_shards_on_the_gpu_that_it_is_given(host):
    host.start("8xh100")
    folder = program(host, "python", "#!/bin/sh\necho $GPUADMIT_MIB $GPUADMIT_DEVICES\n").parent
    env = {"SLURM_SHARDS_ON_NODE": "77", "CUDA_VISIBLE_DEVICES": "1"}
    (script,) = examples("slurm")["The job", "sh"]
    done = host.run("sh", "-c", script, env=env | {"PATH": f"{folder}:{host.env['PATH']}"})
    assert done.stdout == f"{76 * 1024} {host.device(1)['uuid']}\n"


def test_the_pytorch_examples_cap_the_allocator(h100):
    with_package, without = examples()["PyTorch", "python"]
    h100.write("torch.py", TORCH)
    env = {"PYTHONPATH": str(h100.folder)}
    done = h100.run(sys.executable, "-c", with_package, env=env)
    assert done.stdout == "cap 0.2526 on 0\n1000 on cuda\n"
    done = h100.cli("run", "--mem", "20GiB", "--", sys.executable, "-c", without, env=env)
    assert done.stdout == "cap 0.2525 on 0\n"


@pytest.mark.parametrize("with_limit", [False, True])
def test_the_docker_examples_mounts_and_entry_point_are_all_that_is_needed(h100, ports, with_limit):
    text = examples()["Docker", "sh"][with_limit]
    words = shlex.split(with_ports(text, ports).replace("\\\n", ""))[2:]
    image = words.index("vllm/vllm-openai")
    options = list(zip(words[:image:2], words[1:image:2], strict=True))
    sources = {"/run/gpuadmit": h100.folder / "run", "/usr/bin/gpuadmit": BIN / "gpuadmit"}
    sources["/usr/lib/gpuadmit/libgpuadmit-limit.so"] = LIBRARY
    sources["/run/gpuadmit"].mkdir()
    os.link(h100.socket, h100.folder / "run/gpuadmit.sock")
    volumes = [value.split(":") for option, value in options if option == "-v"]
    mounts = {sources[source]: target for source, target, *_ in volumes}
    mounts[program(h100, "vllm", STAND_IN.replace('|"', '|" $LD_PRELOAD'))] = "/bin/vllm"
    container = in_container(h100, mounts, dict(options)["--entrypoint"], has_proc=with_limit)
    done = h100.run(*container, *words[image + 1 :], env={"GPUADMIT_SOCKET": ""})
    ending = "| /libgpuadmit-limit.so" if with_limit else "--gpu-memory-utilization 0.5051 |"
    assert done.stdout == f"vllm serve Qwen/Qwen3-8B --port {ports['8001']} {ending}\n"


def test_the_systemd_example_is_valid_and_stops_as_systemd_stops_it(h100, ports):
    (text,) = examples()["systemd", "ini"]
    text = with_ports(text, ports).replace("/usr/bin", str(BIN))
    text = text.replace("/opt/vllm/bin/vllm", str(program(h100, "vllm")))
    if shutil.which("systemd-analyze"):
        unit = h100.write("units/chat.service", text)
        assert "chat.service" not in h100.run("systemd-analyze", "verify", unit).stderr
    service = h100.spawn(*shlex.split(text.partition("ExecStart=")[2].partition("\n")[0]))
    assert service.line().endswith("--gpu-memory-utilization 0.5051")
    assert [(grant["label"], grant["bytes"]) for grant in h100.grants()] == [("chat", 40 * GiB)]
    os.killpg(service.pid, signal.SIGTERM)
    assert service.wait(30) == -signal.SIGTERM
    eventually(lambda: h100.grants()[0]["lingers_for_ms"])
