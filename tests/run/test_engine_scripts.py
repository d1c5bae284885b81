"""An engine that a shell script starts, where no flag can be added."""

import pytest

from harness.commands import dry_run, names, program, refused
from harness.engines import SGLANG, VLLM, Launch, refusal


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


def test_an_engine_in_a_shell_script_needs_the_placeholder(h100):
    assert "--gpu-memory-utilization {fraction}" in refused(h100, "--", "sh", "-c", "vllm serve m")
    script = "vllm serve m --gpu-memory-utilization {fraction}"
    assert dry_run(h100, "--", "sh", "-c", script)["command"][-1].endswith("utilization 0.101")
