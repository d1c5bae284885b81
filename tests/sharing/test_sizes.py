"""Shares, open ranges and `--mem auto`, from the command line and both libraries."""

import pytest

import gpuadmit
from harness import H100_GRANTABLE, GiB, MiB, eventually
from harness.commands import dry_run, names, program, refused, run
from harness.limit import OUT_OF_MEMORY, PROGRAM, Cuda, enforced, needs_plain_build
from harness.users import ALICE, as_user


def use_and_end(host, size, label="train", mem="40GiB", **options):
    process = host.gpu_process(size, **options)
    grant = host.grant(mem, "--label", label, holder=process, **options)
    host.end(process)
    eventually(lambda: grant["id"] not in host.grant_ids())


def auto(host, mem="auto", label="train", **options):
    return host.json(
        "acquire", "--dry-run", "--ttl", "1h", "--mem", mem, "--label", label, **options
    )["grant"]["bytes"]


@pytest.mark.parametrize("shares", [["50%"] * 2, ["12.5 %"] * 8, ["70%", "20%", "10%"], ["all"]])
def test_shares_that_add_up_to_one_fit_together_and_fill_the_gpu(h100, shares):
    for share in shares:
        h100.grant(share)
    device = h100.device()
    assert 0 <= H100_GRANTABLE - device["granted_bytes"] - device["context_bytes"] < len(shares)


def test_a_share_pays_for_each_of_its_contexts(h100):
    sizes = [h100.grant("50%", "--processes", count)["bytes"] for count in (1, 3)]
    assert sizes[0] - sizes[1] == 2 * GiB


def test_a_share_is_of_the_largest_gpu_that_it_may_use(host):
    host.start("workstation")
    sizes = [device["grantable_bytes"] for device in host.devices()]
    assert auto(host, "all") == max(sizes)
    assert host.grant("all", "--device", sizes.index(min(sizes)))["bytes"] == min(sizes)


def test_an_open_range_takes_all_that_is_left_and_waits_for_its_least(h100):
    h100.grant("50GiB")
    left = h100.device()["available_bytes"]
    assert h100.grant("8GiB..")["bytes"] == left
    h100.waiter("8GiB..")
    assert "8.0 GiB.. for" in h100.cli("status").stdout


def test_an_engine_is_sized_for_its_share(h100):
    command = dry_run(h100, "--", program(h100, "vllm"), "serve", "m", mem="50%")["command"]
    assert command[-2] == "--gpu-memory-utilization"
    assert 0.47 < float(command[-1]) < 0.5


@pytest.mark.parametrize(
    ("mem", "advice"),
    [
        ("0%", "write a share above 0%"),
        ("150%", "write at most 100% or all"),
        ("1%", "write 2% or more"),
        ("12,5%", "has a comma"),
        ("half%", "write it like 50%"),
        ("8GiB..50%", "in .. for all that fits"),
        ("50%..8GiB", "is less than the share"),
        ("auto", "give a first size, such as auto:20GiB"),
        ("auto:", "such as auto:20GiB"),
        ("auto=20GiB", "such as auto:20GiB"),
        ("auto:20", "did you mean 20GiB"),
    ],
)
def test_a_size_that_cannot_work_says_what_to_write(h100, mem, advice):
    assert advice in h100.cli("acquire", "--mem", mem, "--label", "new", status=2).stderr
    with pytest.raises(gpuadmit.InvalidArgument, match=advice):
        gpuadmit.Client(h100.socket).acquire(mem, label="new")
    assert h100.grants() == []


def test_auto_without_a_label_names_one(h100):
    assert "add --label NAME" in h100.cli("acquire", "--mem", "auto:1GiB", status=2).stderr
    assert "add --label train.py" in refused(h100, "--", "python", "train.py", mem="auto")
    with pytest.raises(gpuadmit.InvalidArgument, match="label"):
        gpuadmit.Client(h100.socket).acquire("auto:1GiB")


@pytest.mark.parametrize("mem", ["25%", "All", "8GiB..", "25%..all", "AUTO: 3GiB"])
def test_python_reads_a_size_as_the_command_line_does(h100, mem):
    expected = auto(h100, mem)
    with gpuadmit.Client(h100.socket).acquire(mem, label="train", processes=1) as grant:
        assert grant.bytes == expected


def test_auto_learns_the_largest_peak_and_keeps_it_through_a_crash(h100):
    assert auto(h100, "auto:20GiB") == 20 * GiB
    for size in ("5000MiB", "3000MiB"):
        use_and_end(h100, size)
    assert auto(h100, "auto:20GiB") == auto(h100) == 5500 * MiB
    h100.api.GetUsage()
    assert auto(h100.restart()) == 5500 * MiB
    assert auto(h100, "auto:20GiB", label="other") == 20 * GiB


def test_auto_learns_from_a_run_that_ended_while_the_daemon_was_away(h100):
    process = h100.gpu_process("5000MiB")
    h100.grant("40GiB", "--label", "train", holder=process)
    h100.stop()
    h100.end(process)
    assert auto(h100.start()) == 5500 * MiB


def test_a_run_that_fails_early_does_not_shrink_the_next(h100):
    def run_with_status(status):
        script = f"gpuadmit-sim use 0 1000MiB </dev/null & read x; kill $!; wait; exit {status}"
        job = run(h100, "--label", "train", "--", "sh", "-c", script, mem="auto:20GiB")
        assert job.line().startswith("ok")
        assert h100.grants()[0]["devices"][0]["peak_bytes"] == 1000 * MiB
        assert job.finish().returncode == status
        eventually(lambda: not h100.grants())
        return auto(h100, "auto:20GiB")

    assert [run_with_status(status) for status in (1, 0)] == [20 * GiB, 1100 * MiB]


def test_grants_that_share_a_holder_do_not_each_learn_its_peak(h100):
    process = h100.gpu_process("21GiB")
    for label, size in (("large", "20GiB"), ("small", "2GiB")):
        h100.grant(size, "--label", label, holder=process)
    h100.end(process)
    eventually(lambda: not h100.grants())
    assert [auto(h100, "auto:3GiB", label) for label in ("large", "small")] == [3 * GiB] * 2


def test_auto_learns_only_from_ones_own_runs(shared):
    shared.start("h100")
    use_and_end(shared, "5000MiB", **as_user(ALICE))
    assert auto(shared, **as_user(ALICE)) == 5500 * MiB
    assert auto(shared, "auto:20GiB") == 20 * GiB


def test_the_margin_never_makes_a_job_too_large_for_its_gpu_or_quota(host):
    use_and_end(host.start("h100"), "75GiB", mem="76GiB")
    assert auto(host) == H100_GRANTABLE
    host.configure(config='[access]\ndefault_quota = "75.5GiB"').cli("reload")
    assert auto(host) == 75.5 * GiB


def test_a_repeat_gets_its_grant_though_auto_has_learned_another_size_since(h100):
    holder, words = h100.idler(), ("--label", "train", "--request-id", "once")
    first = h100.grant("auto:20GiB", *words, holder=holder)
    use_and_end(h100, "5000MiB")
    assert h100.grant("auto:20GiB", *words, holder=holder)["id"] == first["id"]


@needs_plain_build
def test_auto_grows_after_a_run_that_hit_its_limit(h100):
    def allocate(size):
        command = enforced(*PROGRAM, mem="auto:4GiB", words=("--enforce", "--label", "train"))
        cuda = Cuda(h100.spawn(*command))
        cuda("use(0)")
        answer = cuda(f"check(cu.MemAlloc_v2(out(), ctypes.c_size_t({size})))")
        cuda.process.finish()
        return answer

    assert allocate(20 * GiB) == OUT_OF_MEMORY
    assert auto(h100) == 22 * GiB
    assert allocate(20 * GiB) is None
    assert allocate(1000 * GiB) == OUT_OF_MEMORY
    assert 33 * GiB <= auto(h100) < 35 * GiB


def test_an_engine_that_fills_its_grant_has_no_peak_to_learn_from(h100):
    use_and_end(h100, "30GiB", label="chat")
    words = ("--label", "chat", "--", program(h100, "vllm"), "serve", "m")
    assert names(refused(h100, *words, mem="auto"), "--mem auto", "vllm")
    process = run(h100, *words, mem="auto:20GiB")
    assert names(process.line(process.stderr), "--mem auto", "vllm")
    assert process.line().startswith("started")
    assert h100.grants()[0]["bytes"] == 20 * GiB
