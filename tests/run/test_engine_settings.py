"""Each engine's own settings: what is added, what is kept and what is refused."""

import pytest

from harness import H100_VISIBLE, GiB, gpu, machine
from harness.commands import names
from harness.engines import SGLANG, VLLM, Launch, refusal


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
