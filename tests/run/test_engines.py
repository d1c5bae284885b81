"""Without a limit, no engine starts unsized without a word."""

import json
import shlex

import pytest

from harness import H100_VISIBLE, ROOT, GiB, gpu, machine
from harness.commands import names, program, refused

VLLM = ["--gpu-memory-utilization", "0.1262"]
SGLANG = ["--mem-fraction-static", "0.101"]


class Launch:
    """What `run --mem 10GiB` would do with a line, in the host's folder."""

    def __init__(self, host, line, *words, **env):
        command = shlex.split(line)
        options = ["--json", "--dry-run", "--mem", "10GiB", *words, "--"]
        done = host.cli("run", *options, *command, env=env, cwd=host.folder)
        found = json.loads(done.stdout)
        assert "{" in line or found["command"][: len(command)] == command
        self.added, self.said = found["command"][len(command) :], done.stderr
        self.engine, self.url, self.env = found["engine"], found["ready_url"], found["environment"]
        self.is_gated = found["grant"]["gate"] != "NONE"


def refusal(host, line, *words, **env):
    options = {"mem": "10GiB", "env": env, "cwd": host.folder}
    return refused(host, "--dry-run", *words, "--", *shlex.split(line), **options)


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


def test_where_no_setting_can_reach_the_engine_it_is_refused_with_enforce(h100):
    program(h100, "serve", "#!/usr/bin/env bash\r\ncd /srv\r\nexec vllm \\\r\n  serve m\r\n")
    h100.write("job.sh", "python -m sglang.launch_server\n")
    h100.write("lib/inner.sh", 'set -- --port 1; readonly V=vllm\n$V serve "$MODEL" "$@"')
    start = "python t.py\n" * 40 + "(( N = 1 << 4 )); echo $'it\\'s' || exit 1; (cd x; ls)\n"
    h100.write("lib/outer.sh", start + '"$(dirname "$0")/inner.sh"')
    h100.write("job.slurm", "cat <<END\nnothing\nEND\nsource job.sh\n")
    h100.env["PATH"] += f":{h100.folder}/bin"
    for line in (
        "apptainer exec v.sif bash -lc 'vllm serve m'",
        "su ai -c 'source env; python -um sglang.launch_server'",
        "bash -c '$(which vllm) serve m'",
        "bash lib/outer.sh",
        "bin/serve",
        "serve",
        "nice bash job.sh",
        "nohup serve",
        "apptainer exec v.sif bin/serve",
        "bash job.slurm",
        "bash -c 'llama-server & vllm serve b'",
        "bash -c 'vllm serve a --gpu-memory-utilization 0.05 & vllm serve b'",
        "bash -c 'python get.py && $PYTHON -m vllm.entrypoints.openai.api_server'",
        "bash -c 'V=/venv/bin/vllm; $V serve m'",
        "bash -c '${VLLM:-vllm} serve $MODEL'",
        "bash -c 'cd /opt/ComfyUI && python main.py'",
        "bash job.sh --gpu-memory-utilization 0.1",
        "sh -c 'cd . && ./job.sh'",
        "sudo ollama serve",
    ):
        assert "--enforce" in refusal(h100, line), line
        assert Launch(h100, line, "--enforce").added == []


def test_a_script_that_sizes_its_engine_is_checked_gated_and_left_as_it_is(h100):
    def script(text):
        h100.write("job.sh", text)
        return "bash job.sh m --port 81"

    h100.write("in/c.yaml", "gpu-memory-utilization: 0.1\nport: 81\n")
    for text in (
        'vllm serve "$@" --gpu-memory-utilization 0.1 2>&1 | tee -p log & proxy --port 9',
        'vllm serve m --gpu-memory-utilization "$GPUADMIT_FRACTION" --port=$3',
        "vllm serve m --gpu-memory-utilization ${GPUADMIT_FRACTION:-0.9} --port ${PORT:-81}",
        'P=81\nexport ARGS="--gpu-memory-utilization 0.1 --port $P"\nvllm serve m $ARGS',
        'A=(\n  --gpu-memory-utilization 0.1\n  --port "81"\n)\nvllm serve m "${A[@]}"',
        "cd in; vllm serve &>log --config c.yaml",
        'cd "$(dirname "$0")"/in; (cd x; ls); vllm serve --config c.yaml',
        'A=(--port 81 # -tp 2\n)\nA+=(--gpu-memory-utilization 0.1)\nvllm serve m "${A[@]}"',
        "shift 2; declare -r F=0.1; vllm serve m --gpu-memory-utilization $F --port ${1:?}",
    ):
        launch = Launch(h100, script(text))
        assert (launch.added, launch.url, launch.said) == ([], "http://127.0.0.1:81/health", ""), (
            text
        )
    sizing = "vllm serve m --gpu-memory-utilization"
    assert names(Launch(h100, script(f"{sizing} $SHARE")).said, "$SHARE", "--enforce")
    assert "0.9 would exceed" in Launch(h100, script(f"F=0.9; {sizing} $F")).said
    for text in (f"{sizing} 0.1 --port `free_port`", f". .env; {sizing} 0.1 --port ${{P:-1}}"):
        assert not Launch(h100, script(text)).is_gated
    assert "--ready-url" in Launch(h100, f"sh -c '{sizing} 0.1 --port $(free_port)'").said
    assert Launch(h100, f"sh -c 'while :; do {sizing} 0.1 $MORE; done'").is_gated
    assert "2 engines" in Launch(h100, script(f"{sizing} .1 & llama-server")).said
    assert f"job.sh: {VLLM[0]} 0.9 would exceed" in refusal(h100, script(f"{sizing} 0.9"))
    assert "$GPUADMIT_FRACTION" in refusal(h100, script(f"{sizing} {{fraction}}"))
    launch = Launch(h100, script("export CUDA_VISIBLE_DEVICES=3\n./llama-server -m m.gguf\n"))
    assert (launch.env["LLAMA_ARG_FIT_TARGET"], "CUDA_VISIBLE_DEVICES=3" in launch.said) == (
        "70840",
        1,
    )
    launch = Launch(h100, script("sglang serve --mem-fraction-static $GPUADMIT_FRACTION"))
    assert launch.env["GPUADMIT_FRACTION"] == SGLANG[1]


@pytest.mark.parametrize(
    "text",
    [
        "case $1 in\n serve) vllm serve m -tp 8 ;;\n train) python t.py ;;\nesac",
        'if [ -n "$SERVE" ]; then vllm serve m; fi',
        "start() {\n vllm serve m\n}",
        "source flags.env\nvllm serve m $FLAGS",
        '[ "$1" = serve ] &&\n vllm serve m',
        "curl localhost || vllm serve m",
        'vllm serve "$9" "${@:2}"',
        "OUT=$(vllm run-batch -i in)",
        'C="vllm serve m"\nif true; then C="$C --quantization fp8"; fi\n$C',
        "vllm serve --config written-later.yaml",
        'log "vllm serve must be running"',
    ],
)
def test_an_engine_that_a_script_may_skip_or_size_draws_only_a_warning(h100, text):
    h100.write("job.sh", text)
    launch = Launch(h100, "bash job.sh train")
    assert not launch.is_gated
    assert names(launch.said, "job.sh", "vllm", VLLM[0], "--enforce")
    h100.write("job.sh", f"{text}\nsglang serve")
    assert names(refusal(h100, "bash job.sh"), "job.sh", "sglang", "--enforce")


def test_a_script_that_is_only_copied_or_may_end_first_is_not_refused(h100):
    h100.write("serve.sh", "vllm serve m")
    h100.write("job.sh", "if [ $1 = train ]; then exec python t.py; fi\nvllm serve m")
    for line in ("rsync -a serve.sh out/", "bash -n serve.sh", "bash job.sh train"):
        assert names(Launch(h100, line).said, "vllm", VLLM[0], "--enforce"), line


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


def test_tgi_ollama_comfyui_and_tensorflow_each_get_their_own_setting(h100):
    assert Launch(h100, "text-generation-launcher").added == ["--cuda-memory-fraction", "0.1262"]
    h100.gpu_process("30GiB")
    # TGI's fraction covers its neighbours too.
    tgi = Launch(h100, "text-generation-launcher -p81")
    assert (tgi.added[1], tgi.url) == ("0.5051", "http://127.0.0.1:81/health")
    ollama = Launch(h100, "ollama serve")
    assert (int(ollama.env["OLLAMA_GPU_OVERHEAD"]), ollama.is_gated) == (H100_VISIBLE - 40 * GiB, 0)
    h100.write("main.py", "import comfy.options\ncomfy.options.enable_args_parsing()\n")
    for line in ("python main.py --listen", "apptainer exec c.sif python /opt/ComfyUI/main.py"):
        assert Launch(h100, line).added == ["--reserve-vram", "39.18"]
    assert Launch(h100, "comfy --workspace /w --here launch").added == [
        "--",
        "--reserve-vram",
        "39.18",
    ]
    assert Launch(h100, "comfy launch -- --port 1").added == ["--reserve-vram", "39.18"]
    assert Launch(h100, "python other/main.py").env["TF_FORCE_GPU_ALLOW_GROWTH"] == "true"

    assert "allowed is 39.18" in refusal(h100, "python main.py --reserve-vram 39.1")
    assert Launch(h100, "python main.py --reserve=39.2").added == []
    assert "would exceed" in refusal(h100, "ollama serve", OLLAMA_GPU_OVERHEAD="0")
    assert "would exceed" in refusal(h100, "text-generation-launcher", CUDA_MEMORY_FRACTION="1")
    greedy = Launch(h100, "python t.py", TF_FORCE_GPU_ALLOW_GROWTH="false")
    assert names(greedy.said, "TensorFlow", "--enforce")


def test_more_ranks_than_gpus_are_refused_naming_the_gpus_needed(host):
    host.start("8xh100")
    host.write("c.yaml", "tensor_parallel_size: 2\n")
    for line, count in {
        "vllm serve m -tp 2": 2,
        "vllm serve m --tensor-par=2 -pp 2 --data-parallel-size 2": 8,
        "vllm serve m -tp 2 --nnodes 1": 2,
        "vllm serve --config c.yaml": 2,
        "sglang serve --tp 4": 4,
        "sglang serve --dp 2": 2,
        "sh -c 'vllm serve m --gpu-memory-utilization {fraction} -tp 2 | tail -n 9'": 2,
        "text-generation-launcher --num-shard 2": 2,
    }.items():
        assert f"--gpus {count}" in refusal(host, line), line
        assert f"--gpus {count}" in refusal(host, line, "--enforce"), line
        assert Launch(host, line, "--gpus", count).is_gated
    for line in ("vllm serve m -tp 16 --nnodes 2", "vllm serve --config c.yaml -tp 1"):
        assert Launch(host, line).added == VLLM


@pytest.mark.parametrize(
    "text",
    [
        "port: 8123\nhost: 127.0.0.2\n",
        '\ufeff# ours\r\n---\r\n"port":  "8123"  # here\r\nhost: 127.0.0.2',
        "{port: 1, port: 8123, host: 127.0.0.2, lora-modules: [a, b], hf-overrides: {port: 1}}",
        "base: &base {port: 1, host: 127.0.0.2}\n<<: *base\nport: 8123\nheadless: false\n",
    ],
)
def test_a_config_file_is_read_however_it_is_written(h100, text):
    h100.write("c0.yaml", text)
    for words in ("--config c0.yaml", "--config=c0.yaml"):
        launch = Launch(h100, f"vllm serve m {words}")
        assert (launch.url, launch.added) == ("http://127.0.0.2:8123/health", VLLM)
    assert Launch(h100, "vllm serve m --port 9 --config c0.yaml").url == "http://127.0.0.2:9/health"


def test_a_size_in_a_config_file_counts_as_its_flag(h100):
    def with_file(text):
        h100.write("c.yaml", text)
        return "vllm serve m --config c.yaml"

    line = with_file("gpu-memory-utilization: 0.9\n")
    assert "c.yaml: gpu-memory-utilization 0.9 would exceed" in refusal(h100, line)
    assert Launch(h100, f"{line} --gpu-memory-utilization 0.1").added == []
    assert Launch(h100, with_file("gpu_memory_utilization: 0.1\n")).added == [VLLM[0], "0.1"]
    assert Launch(h100, with_file("gpu_memory_utilization:\n")).added == VLLM
    assert names(
        refusal(h100, with_file("kv-cache-memory-bytes: 21474836480\n")),
        "kv-cache-memory",
        "10.0 GiB",
    )


def test_a_config_file_that_cannot_be_read_is_named(h100):
    line = "vllm serve m --config c.yaml"
    assert names(Launch(h100, line).said, "--config", "c.yaml")
    for text, cause in {
        "a: 1\nport: [1\n": "c.yaml:3: ",
        "port 8123\n": "c.yaml: must have lines like",
        "a: " + "[" * 100_000: "c.yaml:1: ",
        "#" * (2 << 20): "1.0 MiB",
    }.items():
        h100.write("c.yaml", text)
        assert cause in refusal(h100, line)
    h100.write("c.yaml", "&self {<<: [*self, *self], port: 1}")
    assert Launch(h100, line).url == "http://127.0.0.1:1/health"


def test_llama_cpps_prefix_moves_its_health_route(h100):
    assert Launch(h100, "llama-server --api-prefix /a").url == "http://127.0.0.1:8080/a/health"
    assert Launch(h100, "llama-server", LLAMA_ARG_API_PREFIX="/b").url.endswith(":8080/b/health")


def test_an_abbreviation_is_the_flag_that_it_abbreviates(h100):
    server = "python -m sglang.launch_server"
    for flag in ("--mem-frac 0.9", "--mem=0.9", "--mem_fraction 0.9"):
        assert "0.9 would exceed" in refusal(h100, f"{server} {flag}")
    launch = Launch(h100, f"{server} --mem-frac 0.05 --por 7")
    assert (launch.added, launch.url) == ([], "http://127.0.0.1:7/health")
    assert "--engine none" in refusal(h100, "vllm serve m --num-gpu-blocks 9")
    assert Launch(h100, "vllm serve m --device cuda --config-format hf").added == VLLM
    assert Launch(h100, "llama-server --fit on").env["LLAMA_ARG_FIT_TARGET"] == "70840"


def test_a_fixed_cache_is_allowed_with_a_warning_if_it_leaves_room(h100):
    launch = Launch(h100, "vllm serve m --kv-cache-memory-bytes 2G")
    assert (launch.added, "8.0 GiB" in launch.said) == (VLLM, True)
    assert names(refusal(h100, "vllm serve m --kv-cache-memory=10G"), "kv-cache-memory", "10.0 GiB")
    assert names(refusal(h100, "vllm serve m --kv-cache-memory-bytes lots"), "lots", "size")


def test_what_sizing_cannot_cover_draws_a_warning(h100):
    assert "--enforce" in Launch(h100, "llama-server --models-dir d").said
    for flags in ("-sm tensor", "-ncmoe 3", "-cmoe"):
        assert names(Launch(h100, f"llama-server {flags} -v").said, flags, "--mem")
    assert Launch(h100, "llama-server -sm layer").said == ""
    for words in ([], ["--enforce"]):
        said = Launch(h100, "vllm serve m -tp 2 --distributed-executor-backend ray", *words).said
        assert names(said, "Ray", "foreign")


def test_sglang_starts_on_gpus_with_unequal_neighbours_and_gets_its_grant(host):
    host.start(machine(gpu(), gpu()))
    host.gpu_process("50GiB")
    launch = Launch(host, "sglang serve --tp 2", "--gpus", 2)
    assert launch.env["SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK"] == "0"
    # Its ranks all reckon with the least free memory. Replicas each reckon with their own.
    assert 0.999 < float(launch.added[1]) * (H100_VISIBLE - 50 * GiB) / (8 * GiB) <= 1
    assert Launch(host, "sglang serve --dp 2", "--gpus", 2).added == SGLANG


def test_an_admin_can_add_an_engine_and_change_a_known_one(h100):
    text = """
    [mine]
    commands = ["my-server start"]
    mib_to_leave = ["--leave"]
    port = 9000
    [vllm]
    port = 8001
    [greedy]
    commands = ["greedy"]
    """
    h100.env["GPUADMIT_ENGINES"] = str(h100.write("engines.toml", text))
    mine, vllm = Launch(h100, "nice my-server start"), Launch(h100, "vllm serve")
    assert (mine.added, mine.url) == (["--leave", "70840"], "http://127.0.0.1:9000/health")
    assert (vllm.added, vllm.url) == (VLLM, "http://127.0.0.1:8001/health")
    assert Launch(h100, "./x", "--engine", "Mine").added == mine.added
    assert "--enforce" in refusal(h100, "greedy")
    assert h100.env["GPUADMIT_ENGINES"] in h100.cli("doctor").stdout
    h100.env["GPUADMIT_ENGINES"] = str(ROOT / "config/engines.toml")
    assert Launch(h100, "vllm serve").added == VLLM


def test_a_wrong_table_of_engines_is_refused_with_its_line(h100):
    path = h100.env["GPUADMIT_ENGINES"] = str(h100.folder / "engines.toml")
    assert f"{path}: No such file" in refusal(h100, "true")
    for text, cause in {
        "[a]\ncomands = ['a']\n": ":2: a.comands: ",
        "[a]\ncommands = ['']\n": ":2: a.commands: ",
        "[a]\nport = 70000\n": ":2: a.port: ",
        "[none]\n": ":1: none: ",
        "[llama.cpp]\nport = 1\n": '["llama.cpp"]',
        "[jax]\nshare_of_total = ['--share']\n": "only variables",
        "port = 1\n": ":1: port: ",
    }.items():
        h100.write("engines.toml", text)
        assert cause in refusal(h100, "true"), text
    assert len(h100.findings("engines", level="PROBLEM", status=1)) == 1
