"""Finding an engine in a command, behind whatever starts it, and nowhere else."""

import shlex

from harness.commands import dry_run, names, program, refused
from harness.engines import SGLANG, VLLM, Launch, refusal


def test_an_engine_is_sized_and_gated_behind_any_launcher(h100):
    shim = program(h100, "python3", '#!/bin/bash\nexec manager exec "${0##*/}" "$@"\n')
    h100.env["PATH"] = f"{shim.parent}:{h100.env['PATH']}"
    program(h100, "with-env", '#!/bin/sh\nexec "$@"\n')
    for line, added in {
        "apptainer exec --nv v.sif vllm serve m": VLLM,
        "uv run -m vllm.entrypoints.openai.api_server": VLLM,
        "uv run --module vllm.entrypoints.openai.api_server": VLLM,
        "with-env vllm serve m": VLLM,
        "uvx --from vllm vllm@0.11 serve m": VLLM,
        "pipx run vllm==0.11 serve m": VLLM,
        "python3 -mvllm.entrypoints.openai.api_server": VLLM,
        "some-new-launcher --gpu 1 --mem 4 -x vllm serve m": VLLM,
        "nsys profile -o out /venv/bin/vllm preload m": VLLM,
        "python launch.py -- vllm serve m": VLLM,
        "python -m cProfile -o x -m vllm.entrypoints.cli.main serve m": VLLM,
        "python3 -um sglang.launch_server": SGLANG,
        "python3.12 -X faulthandler -Ium sglang.launch_server": SGLANG,
        "python -m sglang_router.launch_server": SGLANG,
        "torchrun --nproc-per-node 1 -m sglang.launch_server": SGLANG,
        "srun --mem 0.9 --port 1 python -m sglang.launch_server": SGLANG,
        "strace -f ./build/bin/llama-server": [],
        "sudo -u ai -E llama serve": [],
    }.items():
        launch = Launch(h100, line)
        assert (launch.added, launch.is_gated, launch.said) == (added, True, ""), line


def test_behind_a_launcher_that_drops_variables_it_gets_a_flag_and_a_warning(h100):
    for line in ("sudo -u ai llama-server", "env -i llama serve"):
        launch = Launch(h100, line)
        assert launch.added == ["--fit-target", "70840"]
        assert "CUDA_VISIBLE_DEVICES" in launch.said


def test_a_command_that_only_mentions_an_engine_is_left_alone(h100):
    program(h100, "vllm", "#!/usr/bin/python\nfrom vllm.entrypoints.cli.main import main\n")
    script = """
    conda activate vllm; uv pip install vllm torch
    pkill -f "vllm serve" || pkill llama-server
    echo "Make sure that
      vllm serve is running"
    cat <<-'END' >&2
      vllm serve m
    END
    vllm --version; vllm serve --help; llama-server --version
    bash job.sh
    """
    h100.write("job.sh", script)
    for line in (
        "bin/vllm chat",
        "python -m pip install vllm sglang",
        "python -m pytest -m vllm",
        "git commit -m vllm",
        "python -m sglang.bench_serving",
        "python -m sglang_router.launch_router",
        "python eval.py --server llama-server --prompt 'vllm serve m'",
        "./ask 'how do I run vllm serve'",
        "ollama run m",
        "apptainer exec vllm.sif python train.py",
        "sh -c 'ls # vllm serve'",
        "python -m bench --backend llama-server --rounds 3",
        "pytest -k llama-server",
        "nsys profile -o llama-server python train.py",
        "cmake --build build --target llama-server -j",
        "bash job.sh",
    ):
        launch = Launch(h100, line)
        assert (launch.engine, launch.added, launch.said) == (None, [], ""), line


def test_an_engine_that_is_only_imported_or_an_images_entry_point_draws_a_warning(h100):
    h100.write("batch.py", "# gpuadmit run\nimport os, vllm.engine\n")
    h100.write("sized.py", "from vllm import LLM\nos.environ['GPUADMIT_FRACTION']\n")
    for line in (
        "uv run batch.py",
        "sh -c 'cd . && python batch.py'",
        "python -c 'import os; import sglang as sgl'",
        "apptainer run --nv vllm-openai.sif --model m",
    ):
        launch = Launch(h100, line)
        assert (launch.added, "GPUADMIT_FRACTION" in launch.said) == ([], True), line
        assert "--enforce" in launch.said
    assert Launch(h100, "python sized.py").said == ""


def test_apptainer_is_handed_the_variables_even_with_a_clean_environment(h100):
    env = Launch(h100, "apptainer exec --cleanenv l.sif llama-server").env
    for name in ("LLAMA_ARG_FIT_TARGET", "CUDA_VISIBLE_DEVICES"):
        assert env[f"APPTAINERENV_{name}"] == env[f"SINGULARITYENV_{name}"] == env[name]
    line = "apptainer exec --env CUDA_VISIBLE_DEVICES=3 v.sif vllm serve m"
    assert names(refusal(h100, line), "CUDA_VISIBLE_DEVICES=3", "--device")


def test_engines_are_recognised_however_they_are_started(h100):
    commands = {
        "/opt/venv/bin/vllm serve m": "vllm",
        "python3 -u -m vllm.entrypoints.openai.api_server": "vllm",
        "python /opt/venv/bin/vllm serve m": "vllm",
        "env A=b uv run --frozen vllm serve m": "vllm",
        "python -m sglang.launch_server": "sglang",
        "sglang serve": "sglang",
        "numactl -N 0 ./llama-server": "llama.cpp",
        "sh -c 'cd vllm && llama-server'": "llama.cpp",
        "conda run -n vllm python train.py": None,
        "python bench.py -m vllm": None,
        "pip install vllm": None,
        "vllm chat --quick hello": None,
        "python /opt/venv/bin/vllm complete": None,
        "sh -c 'vllm bench serve --model m'": None,
        "vllm bench throughput --model chat": "vllm",
        "python -m vllm_tools": None,
    }
    found = {line: dry_run(h100, "--", *shlex.split(line)).get("engine") for line in commands}
    assert found == commands


def test_an_engine_can_be_named_or_denied(h100):
    named = dry_run(h100, "--engine", "vLLM", "--", "./serve.sh")
    assert named["command"] == ["./serve.sh", "--gpu-memory-utilization", "0.101"]
    denied = dry_run(h100, "--engine", "none", "--", "vllm", "--gpu-memory-utilization", "0.9")
    assert denied["command"] == ["vllm", "--gpu-memory-utilization", "0.9"]
    assert names(refused(h100, "--engine", "x", "--", "true"), "vllm", "sglang", "llama.cpp")
    assert dry_run(h100, "--engine", "llama", "--", "true")["engine"] == "llama.cpp"
