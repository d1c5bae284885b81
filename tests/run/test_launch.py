"""What the command is handed: its GPUs, the grant's figures, and its engine's knob."""

import shlex

import pytest

from harness import H100_UUID, H100_VISIBLE, GiB, MiB, gpu, machine
from harness.commands import dry_run, names, program, refusal_of_run, refused, run


def environment(host, *words, mem="8GiB", **options):
    lines = host.cli("run", "--mem", mem, *words, "--", "env", "-0", **options).stdout.split("\0")
    return dict(line.split("=", 1) for line in lines if line)


def uuids(host):
    return [record["uuid"] for record in host.records()]


def test_any_command_gets_the_grants_figures_as_variables(h100):
    h100.grant("1GiB")
    found = environment(h100)
    assert {name: value for name, value in found.items() if h100.env.get(name) != value} == {
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
        "CUDA_VISIBLE_DEVICES": H100_UUID,
        "GPUADMIT_BYTES": "8589934592",
        "GPUADMIT_DEVICES": H100_UUID,
        "GPUADMIT_FRACTION": "0.101",
        "GPUADMIT_GRANT_ID": "1-2",
        "GPUADMIT_LANE": "1",
        "GPUADMIT_LANES": "1",
        "GPUADMIT_MIB": "8192",
        "TF_FORCE_GPU_ALLOW_GROWTH": "true",
        "XLA_CLIENT_MEM_FRACTION": "0.101",
    }


def test_placeholders_stand_for_what_was_really_granted(h100):
    words = ["{bytes}", "--cap={mib}M", "{fraction}", "80{lane}{lane}", "${mib}", "{size}"]
    done = h100.cli("run", "--mem", "1GiB..200GiB", "--", "echo", *words)
    assert done.stdout == "81747155019 --cap=77960M 0.9615 8000 ${mib} {size}\n"


def test_a_tiny_grants_fraction_is_not_rounded_to_zero(h100):
    assert environment(h100, mem="1MiB")["GPUADMIT_FRACTION"] == "0.00001"


def test_the_grant_is_chosen_within_cuda_visible_devices(host):
    host.start("8xh100")
    all_gpus = uuids(host)
    host.grant("70GiB", "--device", 2)

    def chosen(visible, *words):
        found = environment(host, *words, env={"CUDA_VISIBLE_DEVICES": visible})
        return [all_gpus.index(uuid) for uuid in found["CUDA_VISIBLE_DEVICES"].split(",")]

    assert chosen("2,5") == [5]
    assert chosen("5,5") == [5]
    assert chosen(f"{all_gpus[6][:12]},{all_gpus[2]}") == [6]
    assert chosen("7,2,4", "--gpus", 2) == [4, 7]
    assert chosen("3,4", "--device", 4, "--device", 0) == [4]
    for visible, words in [("", []), ("-1,0", []), ("8", []), ("3", ["--device", 4])]:
        message = refused(host, *words, "--", "true", env={"CUDA_VISIBLE_DEVICES": visible})
        assert f'CUDA_VISIBLE_DEVICES="{visible}"' in message
    hidden = {"CUDA_VISIBLE_DEVICES": "2,-1,5"}
    refusal = refusal_of_run(host, "--wait", 0, "--", "true", env=hidden)
    assert refusal["reason"] == "INSUFFICIENT_MEMORY"
    assert [device["device_ordinal"] for device in refusal["devices"]] == [2]


def test_vllm_gets_its_gpu_as_an_ordinal_in_pci_order(host):
    host.start("workstation")
    found = dry_run(host, "--device", "GPU-4090", "--", "vllm", "serve", "m")["environment"]
    assert (found["CUDA_VISIBLE_DEVICES"], found["CUDA_DEVICE_ORDER"]) == ("1", "PCI_BUS_ID")


def test_vllm_gets_a_uuid_where_a_mig_gpu_makes_ordinals_unsure(host):
    host.start(machine(gpu(mig=True), gpu()))
    found = dry_run(host, "--", "vllm", "serve", "m")["environment"]
    assert found["CUDA_VISIBLE_DEVICES"] == "GPU-20000000-0000-4000-8000-000000000000"


def test_a_command_that_selects_its_own_gpu_is_refused(h100):
    for words in (["env", "CUDA_VISIBLE_DEVICES=1", "x"], ["sh", "-c", "CUDA_VISIBLE_DEVICES=1 x"]):
        assert names(refused(h100, "--", *words), "CUDA_VISIBLE_DEVICES=1", "--device")


def test_vllm_gets_the_grants_share_and_never_its_default(h100):
    vllm = program(h100, "vllm")
    done = h100.cli("run", "--mem", "8GiB", "--", vllm, "serve", "m", "--port", "0")
    assert done.stdout == "started serve m --port 0 --gpu-memory-utilization 0.101\n"
    assert 8 * GiB - 8 * MiB < float(done.stdout.split()[-1]) * H100_VISIBLE <= 8 * GiB


def test_sglang_gets_a_share_of_free_memory_with_a_margin(h100):
    h100.gpu_process("30GiB")
    command = dry_run(h100, "--", "sglang", "serve", mem="20GiB")["command"]
    assert command == ["sglang", "serve", "--mem-fraction-static", "0.3253"]
    # Four fifths of 20 GiB, over what the other process leaves of the device.
    assert 0 <= 16 * GiB / (H100_VISIBLE - 30 * GiB) - float(command[-1]) < 0.0001


def test_a_share_never_exceeds_the_classs_ceiling(host):
    host.start("gb10")
    assert dry_run(host, "--", "vllm", mem="1GiB..200GiB")["command"][-1] == "0.8239"
    assert float(dry_run(host, "--", "sglang", mem="1GiB..200GiB")["command"][-1]) <= 0.85


def test_llama_cpp_is_told_to_leave_the_rest_of_each_gpu_free(host):
    host.start(machine(gpu("4090"), gpu("t4")))
    launch = dry_run(host, "--gpus", 2, "--", "llama-server")
    # 24080.875 and 14917.6875 MiB are free.
    assert launch["environment"]["LLAMA_ARG_FIT_TARGET"] == "15889,6726"
    assert launch["command"] == ["llama-server"]


def test_free_memory_is_read_after_the_wait(h100):
    neighbour = h100.gpu_process("75GiB")
    server = program(h100, "llama-server", "#!/bin/sh\necho $LLAMA_ARG_FIT_TARGET\n")
    process = run(h100, "--", server, "--port", "0", mem="8GiB")
    assert "waiting" in process.line(process.stderr)
    neighbour.die()
    assert process.line() == "72888"


def test_on_unlike_gpus_a_share_fits_the_largest(host):
    host.start(machine(gpu("t4"), gpu("h100")))
    assert dry_run(host, "--gpus", 2, "--", "vllm", "serve")["command"][-1] == "0.101"


@pytest.mark.parametrize(
    ("line", "allowed"),
    [
        ("vllm serve --gpu-memory-utilization {}", "0.101"),
        ("vllm serve --gpu_memory_utilization={}", "0.101"),
        ("sh -c 'vllm serve --gpu-memory-utilization {}'", "0.101"),
        ("sglang serve --mem-fraction-static {}", "0.0757"),
        ("env XLA_PYTHON_CLIENT_MEM_FRACTION={} python train.py", "0.101"),
        ("llama-server -fitt {}", "72888"),
        ("env LLAMA_ARG_FIT_TARGET={} llama-server", "72888"),
    ],
)
def test_the_users_own_setting_is_kept_if_it_fits_and_else_refused(h100, line, allowed):
    h100.env["PATH"] += f":{h100.folder}/bin"
    for name in ("vllm", "sglang", "llama-server"):
        program(h100, name)
    excess = "72887" if "llama" in line else "0.102"
    message = refused(h100, "--", *shlex.split(line.format(excess)))
    assert names(message, f"{excess} ", "8.0 GiB", f" {allowed}.")
    fitting = shlex.split(line.format(allowed))
    assert dry_run(h100, "--", *fitting)["command"] == fitting


def test_a_setting_that_can_never_fit_is_refused_before_the_wait(h100):
    h100.grant("76GiB")
    vllm = ["--", program(h100, "vllm"), "serve"]
    assert " 0.101." in refused(h100, *vllm, "--gpu-memory-utilization", "0.9")
    for value in ("nan", "0", "-1", "half", ""):
        assert names(
            refused(h100, *vllm, "--gpu-memory-utilization", value), f'"{value}"', "fraction"
        )


def test_settings_that_bypass_the_knob_are_refused(h100):
    assert "--engine none" in refused(h100, "--", "vllm", "serve", "--kv-cache-memory-bytes=9G")
    assert "--engine none" in refused(h100, "--", "llama-server", "--fit", "off")
    assert "LLAMA_ARG_FIT 0" in refused(h100, "--", "llama-server", env={"LLAMA_ARG_FIT": "0"})


def test_fixing_llama_cpps_layers_draws_a_warning(h100):
    def warning(*words):
        return h100.cli("run", "--dry-run", "--mem", "8GiB", "--", "llama-server", *words).stderr

    assert names(warning("-ngl", "99"), "-ngl 99", "--mem")
    assert warning("-ngl", "auto", "--fit", "on") == ""


def test_an_inherited_jax_fraction_is_lowered_to_the_grant(h100):
    old, new = "XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"
    found = environment(h100, env={old: "0.75"})
    assert (found[old], found.get(new)) == ("0.101", None)
    found = environment(h100, env={old: "0.75", new: "0.05"})
    assert (found[old], found[new]) == ("", "0.05")
    found = environment(h100, env={old: "0.05"})
    assert (found[old], found.get(new)) == ("0.05", None)
    assert " 0.101." in refused(h100, "--engine", "jax", "--", "true", env={new: "0.75"})


def test_a_dry_run_prints_a_command_line_that_does_what_run_would(h100):
    command = ["--", "sh", "-c", 'echo "it\'s {mib}" $CUDA_VISIBLE_DEVICES $GPUADMIT_FRACTION']
    printed = h100.cli("run", "--mem", "8GiB", "--dry-run", *command).stdout
    assert h100.events("GRANTED") == []
    really = h100.cli("run", "--mem", "8GiB", *command).stdout
    assert h100.run("sh", "-c", printed).stdout == really == f"it's 8192 {H100_UUID} 0.101\n"


def test_a_dry_run_never_waits(h100):
    h100.grant("70GiB")
    refusal = refusal_of_run(h100, "--dry-run", "--", "true", mem="20GiB")
    assert (refusal["reason"], h100.grant_ids()) == ("INSUFFICIENT_MEMORY", ["1-1"])
