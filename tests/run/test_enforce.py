"""`gpuadmit run --enforce`, its default in the config, and what is shown of it."""

import json
import os
import shlex
import shutil
import signal

import pytest

from harness import BIN, GiB, MiB, eventually, rpc_error
from harness.commands import dry_run, is_silent, names, program, refused, run
from harness.limit import (
    LIBRARY,
    LINKED,
    OUT_OF_MEMORY,
    PROGRAM,
    Cuda,
    Job,
    enforced,
    needs_plain_build,
)

BY_DEFAULT = "[run]\nenforce = true\n"


def copy_of_cli(host, folder):
    (host.folder / folder).mkdir()
    return shutil.copy(BIN / "gpuadmit", host.folder / folder)


@needs_plain_build
def test_a_grant_is_enforced_once_a_process_starts_cuda_and_stays_so_after_a_restart(h100):
    plain = h100.grant("1GiB")
    job = Job(h100)
    job.first("nvml()")
    assert (plain["enforced"], plain["limit_bytes"]) == (False, None)
    assert (job.grant()["enforced"], job.grant()["limit_bytes"]) == (False, 10 * GiB)
    assert "enforce:pending" in h100.cli("grants").stdout
    assert "enforced" not in h100.cli("status").stdout

    job.first("use(0)")
    eventually(lambda: job.grant()["enforced"])
    os.kill(job.keeper(), signal.SIGSTOP)
    h100.restart()
    assert [(use["grant_id"], use["enforced"]) for use in h100.device()["uses"]] == [
        (job.id, True),
        (plain["id"], False),
    ]
    for command in ("status", "grants"):
        (line,) = (line for line in h100.cli(command).stdout.splitlines() if "enforced" in line)
        assert job.id in line
    assert h100.findings("limit") == []
    os.kill(job.keeper(), signal.SIGCONT)


@needs_plain_build
def test_the_limit_needs_no_daemon_which_hears_of_it_when_it_is_back(h100):
    job = Job(h100)
    h100.crash()
    assert job.first("use(0); cu.MemAlloc_v2(out(), 10 * GiB), cu.MemAlloc_v2(out(), 1)") == (0, 2)
    h100.start()
    eventually(lambda: job.grant()["enforced"])
    assert h100.json("resize", job.id, "11GiB")["grant"]["limit_bytes"] == 11 * GiB
    assert job.first.free() == GiB


@needs_plain_build
def test_a_resize_has_moved_the_limit_when_it_returns(h100):
    job = Job(h100)
    job.first("use(0); a = get.MemAlloc_v2(8 * GiB); None")
    for size in range(9, 30):
        h100.cli("resize", job.id, f"{size}GiB")
        assert job.first("info()") == ((size - 8) * GiB, size * GiB)
    h100.cli("resize", job.id, "4GiB")
    assert job.first("info(), cu.MemAlloc_v2(out(), 1)") == ((0, 4 * GiB), 2)
    assert "overruns" in h100.findings("limit")[0]
    assert job.first("cu.MemFree_v2(a), cu.MemAlloc_v2(out(), 4 * GiB)") == (0, 0)

    os.kill(job.keeper(), signal.SIGSTOP)
    assert names(h100.cli("resize", job.id, "5GiB").stderr, "`run`", "limit")
    os.kill(job.keeper(), signal.SIGCONT)
    eventually(lambda: job.first.free() == GiB)


@needs_plain_build
@pytest.mark.parametrize("words", [["--enforce"], []])
def test_a_neighbours_exit_gives_an_engine_nothing_or_else_its_user_is_told(h100, words):
    neighbour = h100.gpu_process("30GiB")
    engine = Job(h100, mem="40GiB", words=words).first
    engine("use(0)")
    neighbour.die()
    taken = engine("n = info()[0] // GiB * GiB; get.MemAlloc_v2(n); n")
    if words:
        assert taken == 40 * GiB
        assert h100.device()["overrun_bytes"] == 0
        assert engine.process.finish().stderr == ""
    else:
        assert taken == 78 * GiB
        said = engine.process.line(engine.process.stderr)
        assert names(said, "1-1", "40.0 GiB", "36.9 GiB", "GPU 0", "--enforce")
        assert h100.grants()[0]["devices"][0]["overrun_bytes"] == h100.device()["overrun_bytes"]
        assert engine.process.finish().stderr == ""


@needs_plain_build
def test_a_command_that_escapes_the_limit_is_flagged_by_run_and_by_doctor(h100):
    # Nothing can be preloaded into a static program.
    cuda = Cuda(h100.spawn(*enforced("busybox", "env", "-u", "LD_PRELOAD", *PROGRAM)))
    assert (cuda("1"), h100.findings("limit")) == (1, [])
    cuda("use(0)")
    assert names(cuda.process.line(cuda.process.stderr), "GPU 0", "1-1", "LD_PRELOAD")
    (finding,) = h100.findings("limit")
    assert ("1-1" in finding, "overruns" in finding) == (True, False)
    assert h100.grants()[0]["enforced"] is False


@needs_plain_build
@pytest.mark.parametrize(("words", "total"), [(["--enforce"], 20 * GiB), ([], 85017755648)])
def test_a_run_inside_an_enforced_one_has_only_its_own_limit(h100, words, total):
    inner = ["gpuadmit", "run", "--mem", "20GiB", *words, "--", LINKED, "fill"]
    assert int(h100.run(*enforced(*inner)).stdout.split()[1]) == total


def test_it_adds_no_setting_refuses_none_and_skips_the_gate(h100):
    h100.grant("1GiB", "--gate")
    for line in (
        "vllm serve m",
        "vllm serve m --gpu-memory-utilization 0.9 --kv-cache-memory-bytes 99G",
        "sh -c 'vllm serve m'",
        "llama-server --fit off -ngl 99 --models-dir d",
        "python train.py",
    ):
        command = shlex.split(line)
        assert h100.cli("run", "--dry-run", "--enforce", "--mem", "8GiB", *command).stderr == ""
        launch = dry_run(h100, "--enforce", "--", *command)
        assert (launch["command"], launch["enforce"]) == (command, True)
        assert (launch["grant"]["gate"], launch["ready_url"]) == ("NONE", None)
        ours = ("GPUADMIT_", "CUDA_", "APPTAINER", "SINGULARITY")
        others = {name for name in launch["environment"] if not name.startswith(ours)}
        assert others == {"LD_PRELOAD"}
    gated = dry_run(h100, "--enforce", "--gate", "--", "vllm", "serve")
    assert (gated["grant"]["gate"], gated["ready_url"]) == (
        "WAITING",
        "http://127.0.0.1:8000/health",
    )


def test_four_enforced_engines_start_at_once(h100):
    vllm = program(h100, "vllm")
    engines = [run(h100, "--enforce", "--", vllm, "serve", mem="8GiB") for _ in range(4)]
    assert [engine.line() for engine in engines] == ["started serve"] * 4
    assert all(is_silent(engine) for engine in engines)


def test_the_fraction_is_a_share_of_the_grant(h100):
    script = "echo {fraction} $GPUADMIT_FRACTION {mib}"
    done = h100.cli("run", "--enforce", "--mem", "20GiB", "--", "sh", "-c", script)
    assert done.stdout == "1 1 20480\n"
    sglang = ["sglang", "serve", "--mem-fraction-static", "{fraction}"]
    assert dry_run(h100, "--enforce", "--", *sglang, mem="20GiB")["command"][-1] == "0.8"
    vllm = ["vllm", "serve", "--gpu-memory-utilization", "{fraction}"]
    assert dry_run(h100, "--enforce", "--", *vllm)["command"][-1] == "0.9"


def test_the_users_own_preload_stays_first(h100):
    env = {"LD_PRELOAD": f"libm.so.6 {LIBRARY}:libz.so.1"}
    found = dry_run(h100, "--enforce", "--", "true", env=env)["environment"]
    assert found["LD_PRELOAD"] == f"libm.so.6:libz.so.1:{LIBRARY}"


def test_apptainer_is_not_handed_the_limit_of_a_run_around_this_one(h100):
    h100.env["PATH"] += f":{program(h100, 'apptainer').parent}"
    show = ["sh", "-c", 'echo "${APPTAINERENV_GPUADMIT_LIMIT%%,*}"']
    outer = ["run", "--enforce", "--mem", "1GiB", "--"]
    assert h100.cli(*outer, *show).stdout == "1-1\n"
    assert h100.cli(*outer, "gpuadmit", "run", "--mem", "1GiB", "--", *show).stdout == "\n"


def test_a_launcher_that_may_drop_the_library_draws_a_warning(h100):
    done = h100.cli("run", "--dry-run", "--enforce", "--mem", "1GiB", "--", "sudo", "train")
    assert names(done.stderr, "`sudo`", "limit")


def test_without_a_usable_library_it_fails_before_it_asks_for_memory(h100):
    def error(cli):
        return h100.run(cli, "run", "--enforce", "--mem", "1GiB", "--", "true", status=125).stderr

    alone, spaced = copy_of_cli(h100, "alone"), copy_of_cli(h100, "my files")
    assert f"{h100.folder}/alone/libgpuadmit-limit.so" in error(alone)
    h100.write("alone/libgpuadmit-limit.so", "")
    assert "is not the limit library" in error(alone)
    shutil.copy(LIBRARY, h100.folder / "my files")
    assert names(error(spaced), "my files", "space")
    assert "--no-enforce" in refused(h100, "--enforce", "--no-enforce", "--", "true")
    assert h100.events("GRANTED") == []
    shutil.copy(LIBRARY, h100.folder / "alone")
    h100.run(alone, "run", "--enforce", "--mem", "1GiB", "--", "true")


@needs_plain_build
def test_the_config_makes_it_the_default_and_a_flag_opts_out(host):
    host.start("h100", BY_DEFAULT)
    assert Job(host, words=[]).join()("get.MemAlloc_v2(10 * GiB + 1)") == OUT_OF_MEMORY
    assert Job(host, words=["--no-enforce"]).join()("cu.MemAlloc_v2(out(), 11 * GiB)") == 0


def test_the_default_passes_over_a_command_with_its_own_fraction_or_no_library(host):
    host.start("h100", BY_DEFAULT)
    config = host.write("c.yaml", "gpu_memory_utilization: 0.05\n")
    script = host.write("s.sh", "A='--gpu-mem 0.05'\nvllm serve m $A\n")

    def is_enforced(line, cli="gpuadmit", **env):
        words = ["run", "--json", "--dry-run", "--mem", "8GiB", *shlex.split(line)]
        done = host.run(cli, *words, env=env)
        enforces = json.loads(done.stdout)["enforce"]
        assert ("not enforced" in done.stderr) != enforces
        return enforces

    for line in (
        "vllm serve m --gpu-mem 0.05",
        f"vllm serve m --config {config}",
        "--engine none vllm serve m --gpu-memory-utilization 0.9",
        "./serve.sh --mem-fraction-static=0.05",
        "llama-server -fitt 75000",
        f"--engine none vllm serve m --config {config}",
        f"--engine vllm sh {script}",
        f"python {host.write('t.py', 'LLM(gpu_memory_utilization=0.05)')}",
        "lm_eval --model_args pretrained=m,gpu_memory_utilization=0.05",
        "sudo -u ai vllm serve m",
    ):
        assert not is_enforced(line), line
        assert is_enforced(f"--enforce {line}")
    assert not is_enforced("python train.py", XLA_PYTHON_CLIENT_MEM_FRACTION="0.05")
    for line in ("vllm serve m --gpu-memory-utilization {fraction}", "./train --gpu 0 --mem 1"):
        assert is_enforced(line), line
    assert is_enforced("vllm serve m", XLA_CLIENT_MEM_FRACTION="0.9", OLLAMA_GPU_OVERHEAD="1")
    alone = copy_of_cli(host, "alone")
    assert not is_enforced("true", alone)
    found = json.loads(host.run(alone, "doctor", "--json").stdout)["findings"]
    assert [one["level"] for one in found if one["check"] == "limit"] == ["WARNING"]


def test_a_reported_limit_is_checked_and_once_attached_stays_so(h100):
    grant = h100.api.Acquire(bytes=MiB).grant
    with rpc_error("INVALID_ARGUMENT", "bytes"):
        h100.api.ReportLimit(grant_id=grant.id)
    assert h100.api.ReportLimit(grant_id=grant.id, bytes=MiB, attached=True).grant.enforced
    again = h100.api.ReportLimit(grant_id=grant.id, bytes=2 * MiB).grant
    assert (again.enforced, again.limit_bytes, again.bytes) == (True, 2 * MiB, MiB)
    h100.api.Release(grant_id=grant.id)
    assert h100.api.ReportLimit(grant_id=grant.id, bytes=MiB).HasField("refusal")
