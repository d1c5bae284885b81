"""One limit for all of a holder's processes, whatever becomes of them and of the counter file."""

import os
import random
import signal

import pytest

from harness import GiB, eventually
from harness.commands import names, state_of
from harness.limit import LINKED, OUT_OF_MEMORY, Job, enforced, needs_plain_build
from harness.namespaces import unshare

pytestmark = needs_plain_build
FULL = f"{10 * GiB} {10 * GiB} {10 * GiB}\n"


@pytest.fixture
def job(h100):
    """A grant of 10 GiB, of which its first process has 6."""
    job = Job(h100)
    job.first("use(0); a = get.MemAlloc_v2(6 * GiB); None")
    return job


def assert_gets_exactly(cuda, size):
    assert cuda(f"get.MemAlloc_v2({size + 1})") == OUT_OF_MEMORY
    assert cuda(f"cu.MemFree_v2(get.MemAlloc_v2({size}))") == 0


def test_processes_share_the_limit_and_another_grant_has_its_own(h100, job):
    assert_gets_exactly(job.join(), 4 * GiB)
    assert_gets_exactly(Job(h100).join(), 10 * GiB)


@pytest.mark.parametrize("end", ["os._exit(0)", "os.execv('/bin/sleep', ['sleep', '99'])"])
def test_a_process_that_exits_or_execs_gives_its_bytes_back(job, end):
    other = job.join()
    other("get.MemAlloc_v2(3 * GiB)")
    assert_gets_exactly(job.first, GiB)
    other.process.tell(end)
    eventually(lambda: job.first("cu.MemAlloc_v2(out(), 4 * GiB)") == 0)


def test_a_forked_child_neither_frees_nor_keeps_its_parents_bytes(job):
    parent = job.join()
    parent("a = get.MemAlloc_v2(3 * GiB); None")
    assert parent("os.waitpid(os.fork() or os._exit(cu.MemFree_v2(a)), 0)[1] >> 8") == 3
    assert_gets_exactly(job.first, GiB)
    child = parent("import signal; os.fork() or signal.pause()")
    parent.process.die()
    assert_gets_exactly(job.first, 4 * GiB)
    assert state_of(child) is not None


def test_a_child_forked_before_cuda_starts_counts_for_itself(h100):
    cuda = Job(h100).first
    assert cuda("nvml()[0][1]") == 10 * GiB
    work = "use(0) or cu.MemAlloc_v2(out(), 7 * GiB) or os.write(w, b'x') and signal.pause()"
    cuda(f"import signal; r, w = os.pipe(); os.fork() or ({work}); os.read(r, 1)")
    cuda("use(0)")
    assert_gets_exactly(cuda, 3 * GiB)


def test_a_process_that_closes_its_descriptors_keeps_its_count(h100, job):
    other = job.join()
    other("get.MemAlloc_v2(3 * GiB)")
    is_ours = "'memfd:' in os.path.realpath(f'/proc/self/fd/{fd}')"
    path = h100.write("own", "text")
    replace = f"os.dup2(os.open('{path}', os.O_RDWR), fd)"
    assert len(job.first(f"[{replace} for fd in range(3, 50) if {is_ours}]")) == 1
    assert_gets_exactly(other, GiB)
    other.process.die()
    assert_gets_exactly(job.first, 4 * GiB)
    assert path.read_text() == "text"


def test_a_stopped_process_or_keeper_holds_nobody_up(job):
    other = job.join()
    other.process.tell("[cu.MemFree_v2(get.MemAlloc_v2(1)) for _ in iter(int, 1)]")
    os.kill(job.keeper(), signal.SIGSTOP)
    for _ in range(20):
        other.process.send_signal(signal.SIGSTOP)
        other.process.send_signal(signal.SIGCONT)
    assert job.join().free() > 3 * GiB
    os.kill(job.keeper(), signal.SIGCONT)


LIBC = "import ctypes, os; c = ctypes.CDLL(None); L = b'{linked}'; c.clearenv(); "
WORDS = "(ctypes.c_char_p * 2)(L)"
ENV = "(ctypes.c_char_p * 3)(b'{sim}', b'LD_PRELOAD=libm.so.6')"


@pytest.mark.parametrize(
    "start",
    [
        f"c.execve(L, {WORDS}, {ENV})",
        f"c.execvpe(L, {WORDS}, {ENV})",
        f"c.fexecve(os.open(L, 0), {WORDS}, {ENV})",
        f"c.execveat(-100, L, {WORDS}, {ENV}, 0)",
        f"c.execle(L, L, b'fill', None, {ENV})",
        f"c.posix_spawn(None, L, None, None, {WORDS}, {ENV}); os.wait()",
        f"c.posix_spawnp(None, L, None, None, {WORDS}, {ENV}); os.wait()",
        f"c.putenv(S := b'{{sim}}'); c.execv(L, {WORDS})",
        f"c.putenv(S := b'{{sim}}'); c.execvp(L, {WORDS})",
        "c.putenv(S := b'{sim}'); c.execl(L, L, b'fill', None)",
        "c.putenv(S := b'{sim}'); c.execlp(L, L, None)",
        "c.system(b'{sim} {linked}')",
        "c.popen(b'{sim} {linked}', b'w'); os.wait()",
        "import subprocess; subprocess.run(['/usr/bin/env', '-i', '{sim}', L], env=dict())",
    ],
)
def test_a_child_with_a_replaced_environment_is_still_limited(h100, start):
    code = (LIBC + start).format(linked=LINKED, sim=f"GPUADMIT_SIM_DIR={h100.socket}.sim")
    assert h100.run(*enforced("python3", "-ISc", code)).stdout == FULL


def test_a_scripts_own_preload_is_kept_and_an_empty_variable_turns_the_limit_off(h100):
    script = "export LD_PRELOAD=libm.so.6; printenv LD_PRELOAD; GPUADMIT_LIMIT= printenv LD_PRELOAD"
    limited, free = h100.run(*enforced("sh", "-c", script)).stdout.splitlines()
    assert limited.startswith("libm.so.6:/")
    assert free == "libm.so.6"


@pytest.mark.parametrize(
    "flags", [["--net"], ["--user"], ["--pid", "--fork", "--mount-proc", "--ipc", "--kill-child"]]
)
def test_a_sandbox_that_hides_one_way_to_the_counters_leaves_the_other(job, flags):
    assert_gets_exactly(job.join(*unshare(*flags)), 4 * GiB)


@pytest.mark.skipif(os.geteuid() != 0, reason="it becomes another user")
def test_another_user_gets_the_counters_only_as_the_commands_descendant(h100, job):
    become = "os.setuid(65534); use(0); info()"
    stranger = Job(h100)
    assert stranger.first(become) == (10 * GiB, 10 * GiB)
    outside = h100.spawn(*stranger.first("sys.orig_argv"), env=job.env)
    assert outside.ask(become.replace("info()", "cu.MemAlloc_v2(out(), 1)")) == "2"


def test_1000_kills_at_random_instants_pass_no_limit_lose_no_byte_and_hang_nobody(h100):
    with (h100.folder / "errors").open("w") as errors:
        done = h100.spawn(*enforced(LINKED, "kills", 1000, mem="24GiB"), stderr=errors).finish(110)
    assert "FAILED" not in (h100.folder / "errors").read_text()
    allocations, refusals, left, *_ = map(int, done.stdout.split())
    assert min(allocations, refusals) >= 1000
    assert left == 24 * GiB


def test_the_counter_file_cannot_be_removed_or_cut_short(job):
    for harm in (os.unlink, lambda path: os.truncate(path, 0), lambda path: path.write_text("")):
        with pytest.raises(PermissionError):
            harm(job.counter_file())
    assert_gets_exactly(job.join(), 4 * GiB)


@pytest.mark.parametrize("pattern", [b"\0", b"\xff", None], ids=["zeros", "ones", "noise"])
def test_an_overwritten_counter_file_lifts_no_limit_and_heals(job, pattern):
    size = job.counter_file().stat().st_size
    before = job.join()
    job.overwrite(pattern * size if pattern else random.Random(1).randbytes(size))
    for cuda in (before, job.join()):
        assert cuda("get.MemAlloc_v2(5 * GiB)") == OUT_OF_MEMORY
        assert "damaged" in cuda.process.finish().stderr
    assert_gets_exactly(job.first, 4 * GiB)
    assert_gets_exactly(job.join(), 4 * GiB)


def test_no_flipped_bit_lifts_the_limit(job):
    other = job.join()
    os.kill(job.keeper(), signal.SIGSTOP)
    sound = job.counter_file().read_bytes()[:56]
    for bit in range(8 * len(sound)):
        job.overwrite((int.from_bytes(sound, "little") ^ 1 << bit).to_bytes(len(sound), "little"))
        assert other("get.MemAlloc_v2(4 * GiB + 1)") == OUT_OF_MEMORY
    os.kill(job.keeper(), signal.SIGCONT)


def test_without_its_keeper_a_process_keeps_its_limit_and_a_new_one_gets_nothing(job):
    other, keeper = job.join(), job.keeper()
    other("get.MemAlloc_v2(GiB)")
    os.kill(keeper, signal.SIGKILL)
    eventually(lambda: state_of(keeper) is None)
    other.process.die()
    assert_gets_exactly(job.first, 4 * GiB)
    late = job.join()
    assert late("get.MemAlloc_v2(1)") == OUT_OF_MEMORY
    assert names(late.process.finish().stderr, job.id, "`gpuadmit run`")


def test_a_variable_that_names_another_file_or_nothing_lifts_no_limit(h100, job):
    grant, _, _, uuid = job.env["GPUADMIT_LIMIT"].split(",")
    text, others = h100.write("text", "text"), Job(h100)
    for path in (text, "/dev/null", "/nowhere", others.counter_file()):
        cuda = job.join(GPUADMIT_LIMIT=f"{grant},nobody,{path},{uuid}")
        assert cuda("get.MemAlloc_v2(1)") == OUT_OF_MEMORY
    for value in ("x", ",,,", "," * 5000, "y" * 100_000):
        assert job.join(GPUADMIT_LIMIT=value)("get.MemAlloc_v2(1)") == OUT_OF_MEMORY
    assert (text.read_text(), others.grant()["enforced"]) == ("text", False)
