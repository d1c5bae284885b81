"""How `gpuadmit run` waits for its grant, and how long it holds it."""

import os
import signal

import pytest

from harness import GiB, eventually
from harness.commands import Terminal, dry_run, is_silent, listener, names, refused, run, state_of

ECHO = ["--", "sh", "-c", "echo $$; exec cat"]


def test_it_waits_by_default_and_says_what_for(h100):
    blocker = h100.grant("70GiB")
    process = run(h100, *ECHO, mem="20GiB")
    said = process.line(process.stderr)
    assert said == "gpuadmit: waiting for 20.0 GiB, place 1 of 1; 5.1 GiB is available"
    assert is_silent(process)
    h100.cli("release", blocker["id"])
    process.line()
    assert [(grant["bytes"], grant["label"]) for grant in h100.grants()] == [(20 * GiB, "sh")]


def test_a_terminal_shows_the_place_as_it_changes_and_is_then_cleared(h100):
    blocker = h100.grant("70GiB")
    ahead = h100.waiter("60GiB")
    with Terminal(h100, "gpuadmit", "run", "--mem", "20GiB", "--", "echo", "started") as terminal:
        terminal.expect("place 2 of 2")
        ahead.die()
        assert "\n" not in terminal.expect("place 1 of 1")
        h100.cli("release", blocker["id"])
        assert terminal.expect("started").endswith("\r\x1b[K")


def test_a_limited_wait_ends_in_a_refusal_with_the_arithmetic(h100):
    h100.grant("70GiB", "--label", "the-other-job")
    for wait in ("0", "200ms"):
        assert "the-other-job" in refused(h100, "--wait", wait, "--", "echo", "ran", mem="20GiB")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_a_waiter_that_is_killed_leaves_the_queue_and_never_runs(h100, number):
    blocker = h100.grant("70GiB")
    process = run(h100, *ECHO, mem="20GiB")
    keeper = eventually(h100.waiters)[0]["pid"]
    process.send_signal(number)
    done = process.finish()
    assert (done.returncode, done.stdout) == (-number, "")
    eventually(lambda: state_of(keeper) is None)
    assert (h100.waiters(), h100.grant_ids()) == ([], [blocker["id"]])


def test_the_commands_use_counts_for_its_grant(h100):
    process = run(h100, "--", "sh", "-c", "gpuadmit-sim use 0 8GiB; :", mem="8GiB")
    process.line()
    h100.await_device(used_bytes=8 * GiB, granted_bytes=8 * GiB, foreign_bytes=0, overrun_bytes=0)


def test_the_grant_lasts_until_the_last_descendant_has_gone(h100):
    daemonise = "(setsid sleep 60 >/dev/null 2>&1 & echo $!)"
    script = f"{daemonise}; {daemonise}; exit 3"
    done = h100.cli("run", "--mem", "8GiB", "--", "sh", "-c", script, status=3)
    first, second = map(int, done.stdout.split())
    os.kill(first, signal.SIGKILL)
    eventually(lambda: not os.path.exists(f"/proc/{first}"))
    assert h100.device()["granted_bytes"] == 8 * GiB
    os.kill(second, signal.SIGKILL)
    eventually(lambda: h100.grants() == [])


def test_killing_the_wrapper_frees_nothing_while_the_command_runs(h100):
    process = run(h100, *ECHO, mem="60GiB")
    command = int(process.line())
    process.die()
    assert process.ask("alive") == "alive"
    assert h100.refusal("30GiB")["reason"] == "INSUFFICIENT_MEMORY"
    os.kill(command, signal.SIGTERM)
    eventually(lambda: h100.grants() == [])


def test_killing_the_keeper_is_reported_and_leaves_the_use_charged(h100):
    process = run(h100, "--", "gpuadmit-sim", "use", "0", "8GiB", mem="8GiB")
    process.line()
    h100.await_device(used_bytes=8 * GiB)
    os.kill(h100.grants()[0]["pid"], signal.SIGKILL)
    assert names(process.line(process.stderr), "killed", "orphan")
    assert process.wait(30) == 125
    h100.await_device(granted_bytes=0, orphan_bytes=8 * GiB)


@pytest.mark.parametrize("how", ["stop", "crash"])
def test_a_daemon_restart_disturbs_neither_the_running_nor_the_waiting(h100, how):
    running = run(h100, *ECHO, mem="60GiB")
    running.line()
    held = h100.grant_ids()
    waiting = run(h100, *ECHO, mem="60GiB")
    eventually(h100.waiters)
    getattr(h100, how)()
    assert running.ask("alive") == "alive"
    h100.start()
    eventually(h100.waiters)
    assert h100.grant_ids() == held
    done = running.finish()
    assert (done.returncode, done.stderr) == (0, "")
    waiting.line()
    assert waiting.finish().returncode == 0


def test_a_command_can_end_while_the_daemon_is_away(h100):
    process = run(h100, *ECHO)
    process.line()
    h100.crash()
    assert process.finish().returncode == 0
    h100.start()
    eventually(lambda: h100.grants() == [])


def test_a_gpu_fault_is_explained_and_terminates_the_command_even_after_a_restart(h100):
    process = run(h100, *ECHO)
    process.line()
    h100.restart()
    h100.sim("xid", 0, 119)
    said = process.line(process.stderr)
    assert "Xid 119" in said
    assert "SIGTERM" in said
    assert process.wait(30) == -signal.SIGTERM


def test_a_gpu_fault_terminates_a_server_that_a_shell_script_started(h100):
    script = "trap 'echo leaving; read line; exit' TERM; \"$@\" & wait"
    process = run(h100, "--", "sh", "-c", script, "sh", *listener(h100))
    process.line()
    h100.sim("xid", 0, 119)
    assert process.line() == "leaving"
    assert process.ask("") == "SIGTERM"


def test_ignore_faults_spares_the_command_when_its_gpu_fails(h100):
    process = run(h100, "--ignore-faults", *ECHO)
    process.line()
    h100.sim("xid", 0, 119)
    assert names(process.line(process.stderr), "Xid 119", "runs on")
    assert process.ask("alive") == "alive"
    assert process.finish().returncode == 0


def test_releasing_the_grant_by_hand_does_not_kill_the_command(h100):
    process = run(h100, *ECHO)
    process.line()
    h100.cli("release", *h100.grant_ids())
    assert names(process.line(process.stderr), "released", "runs on")
    assert process.finish().returncode == 0


def test_one_request_id_never_runs_two_commands(h100):
    run(h100, "--request-id", "nightly", *ECHO).line()
    assert names(refused(h100, "--request-id", "nightly", *ECHO, mem="1GiB"), "request id", "1-1")


def test_the_default_label_stops_short_of_what_may_be_a_secret(h100):
    run(h100, "--", "/bin/cat", "/dev/stdin", "--", "token").ask("started")
    assert h100.grants()[0]["label"] == "cat /dev/stdin"


@pytest.mark.parametrize(
    ("command", "label"),
    [
        ("python3 train.py", "train.py"),
        ("/opt/env/bin/python -u -X dev jobs/train.py --token secret", "train.py"),
        ("env A=1 uv run python -m pkg.train eval", "pkg.train eval"),
        ("torchrun --nproc-per-node 2 train.py", "train.py"),
        ("bash jobs/nightly.sh", "nightly.sh"),
        ("python3 -c print(1) secret", "python3"),
        ("python3 - secret", "python3"),
        ("cat train.py", "cat train.py"),
        ("é" * 60, "é" * 45 + "..."),
    ],
)
def test_the_default_label_names_the_script_and_not_its_interpreter(h100, command, label):
    assert dry_run(h100, "--", *command.split())["grant"]["label"] == label
