"""How `gpuadmit run` obeys a recall, waits again and lingers."""

import signal
import time

import pytest

from harness import GiB, eventually
from harness.commands import Terminal, is_silent, listener, names, refused, run, state_of
from harness.limit import LINKED, enforced, needs_plain_build

RESTARTS = ("sh", "-c", "echo $GPUADMIT_RESTARTS $GPUADMIT_GRANT_ID; exec cat")


def job(host, *words, mem="60GiB"):
    return run(host, "--preemptible", *words, mem=mem)


def preempt(host):
    return host.grant("60GiB", "--wait", "20s", "--label", "urgent")


@pytest.mark.parametrize("script", ["exec cat", "trap 'exit 0' TERM; sleep 600 & wait"])
def test_a_recalled_command_is_stopped_and_its_user_told_for_whom(h100, script):
    batch = job(h100, "--", "sh", "-c", f"echo up; {script}")
    assert batch.line() == "up"
    urgent = preempt(h100)
    assert batch.wait() == 75
    assert names(batch.finish().stderr, "recalled", "urgent")
    assert h100.grant_ids() == [urgent["id"]]
    assert names(h100.events("ENDED")[0]["message"], "recalled", "urgent")


def test_every_descendant_gets_one_sigterm_and_sigkill_at_the_deadline(h100):
    listen = " ".join(map(str, listener(h100)))
    script = f"trap : TERM; (setsid {listen} &); sh -c 'trap : TERM; {listen}; :'; :"
    batch = job(h100, "--grace", "2s", "--", "sh", "-c", script)
    pids = [int(batch.line()), int(batch.line())]
    began = time.monotonic()
    preempt(h100)
    assert time.monotonic() - began > 1.9
    assert [state_of(pid) for pid in pids] == [None, None]
    done = batch.finish()
    assert (done.returncode, done.stdout.split()) == (75, ["SIGTERM"] * 2)


def test_what_a_finished_command_left_behind_is_stopped_too(h100):
    done = job(h100, "--requeue", "--", "sh", "-c", "sleep 600 >&- 2>&- & echo $!").finish()
    assert done.returncode == 0
    urgent = preempt(h100)
    assert state_of(int(done.stdout)) is None
    assert (h100.grant_ids(), h100.waiters()) == ([urgent["id"]], [])


def test_what_a_handler_starts_gets_no_sigterm(h100):
    script = "trap 'sleep 0.5; echo saved $?; exit' TERM; sleep 600 & echo up; wait"
    batch = job(h100, "--", "sh", "-c", script)
    assert batch.line() == "up"
    preempt(h100)
    assert batch.line() == "saved 0"


def recall_and_withdraw(host, batch, signalled):
    waiter = host.api.future("Acquire", bytes=60 * GiB, wait_ms=60_000)
    assert "is recalled for" in batch.line(batch.stderr)
    assert signalled in batch.line(batch.stderr)
    waiter.cancel()
    assert "no longer recalled" in batch.line(batch.stderr)
    assert "no SIGKILL" in batch.line(batch.stderr)


def test_a_withdrawn_recall_kills_nothing_but_the_exit_is_not_taken_for_success(h100):
    script = "trap 'echo term' TERM; echo up; until read -r _; do :; done; echo saved"
    batch = job(h100, "--grace", "2s", "--", "sh", "-c", script)
    assert batch.line() == "up"
    recall_and_withdraw(h100, batch, "gets SIGTERM now")
    assert batch.line() == "term"
    time.sleep(2.2)  # nothing must happen at the deadline
    assert (batch.ask(""), batch.wait()) == ("saved", 75)


def test_a_recall_within_the_grace_of_another_sends_no_second_sigterm(h100):
    script = "trap 'echo term' TERM; echo up; while :; do read -r _; done"
    batch = job(h100, "--requeue", "--grace", "5m", "--", "sh", "-c", script)
    assert batch.line() == "up"
    recall_and_withdraw(h100, batch, "gets SIGTERM now")
    recall_and_withdraw(h100, batch, "has had its SIGTERM")
    batch.send_signal(signal.SIGINT)
    assert (batch.wait(), batch.finish().stdout) == (75, "term\n")


def test_a_command_yields_though_nobody_reads_its_output(h100):
    batch = job(h100, "--grace", "500ms", "--", "sh", "-c", "trap '' TERM; echo $$; exec yes >&2")
    pid = batch.line()
    eventually(lambda: state_of(pid) == "S")
    preempt(h100)
    assert batch.wait() == 75


def test_an_interactive_command_has_the_terminal_again_after_a_restart(h100):
    with Terminal(h100, "bash", "--norc") as terminal:
        words = "--mem 60GiB --preemptible --grace 0 --requeue"
        terminal.type(f"gpuadmit run {words} -- bash --norc\n")
        terminal.type("echo start:$GPUADMIT_RESTARTS\n")
        terminal.expect("start:0")
        h100.cli("release", preempt(h100)["id"])
        terminal.expect("restart 1")
        terminal.type("echo start:$GPUADMIT_RESTARTS; exit\n")
        terminal.expect("start:1")
        eventually(lambda: h100.grants() == [])


def test_a_requeued_command_whose_wait_runs_out_still_exits_as_recalled(h100):
    batch = job(h100, "--requeue", "--wait", "200ms", "--", *RESTARTS)
    batch.line()
    preempt(h100)
    assert batch.wait() == 75


def test_a_requeued_command_restarts_in_its_old_place_and_can_tell(h100):
    batch = job(h100, "--requeue", "--request-id", "mine", "--", *RESTARTS)
    starts = [batch.line().split()]
    behind = h100.waiter("60GiB", "--preemptible")
    for _ in range(2):
        urgent = preempt(h100)
        assert [waiter["label"] != "" for waiter in h100.waiters()] == [True, False]
        h100.restart().cli("release", urgent["id"])
        starts.append(batch.line().split())
    assert [count for count, _ in starts] == ["0", "1", "2"]
    assert len({grant for _, grant in starts}) == 3
    assert behind.poll() is None
    assert batch.finish().returncode == 0
    assert behind.finish().returncode == 0


def test_two_idle_commands_do_not_trade_places_for_ever(h100):
    idler = ("--requeue", "--", "sh", "-c", 'gpuadmit idle "$GPUADMIT_GRANT_ID"; exec cat')
    first = job(h100, *idler)
    first.line()
    second = job(h100, *idler)
    assert "idle" in second.line()
    assert [grant["recall"] for grant in h100.grants()] == [None]
    assert [waiter["state"] for waiter in h100.waiters()] == ["HOLDING"]
    assert is_silent(first)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_during_the_grace_or_the_wait_ends_a_requeueing_run(h100, number):
    slow = job(h100, "--requeue", "--grace", "2s", "--", *listener(h100), mem="30GiB")
    slow.line()
    quick = job(h100, "--requeue", "--", *RESTARTS, mem="30GiB")
    quick.line()
    waiter = h100.waiter("70GiB")
    assert slow.line() == "SIGTERM"
    slow.send_signal(number)
    assert (slow.wait(), waiter.wait()) == (75, 0)
    quick.send_signal(number)
    assert quick.wait() == -number
    assert h100.waiters() == []


def test_a_command_that_waits_at_the_gate_yields_without_starting(h100):
    h100.grant("1GiB", "--gate")
    batch = job(h100, "--gate", "--", "echo", "started")
    eventually(lambda: len(h100.grants()) == 2)
    preempt(h100)
    done = batch.finish()
    assert (done.returncode, done.stdout) == (75, "")


@needs_plain_build
def test_a_restarted_command_has_its_limit_again(h100):
    words = ("--preemptible", "--requeue", "--enforce")
    batch = h100.spawn(*enforced(LINKED, "steps", mem="60GiB", words=words))
    batch.line()
    h100.cli("release", preempt(h100)["id"])
    batch.line()
    assert (batch.ask(59 * GiB) == "ok", batch.ask(2 * GiB) == "ok") == (True, False)
    eventually(lambda: h100.grants()[0]["enforced"])


def test_a_server_that_is_restarted_keeps_its_memory(h100):
    words = ("--mem", "60GiB", "--wait", "0", "--linger", "1m", "--", "sh", "-c", "exit 3")
    assert "--label" in h100.cli("run", *words, status=3).stderr
    waiter = h100.waiter("60GiB")
    for _ in range(3):
        h100.cli("run", *words, status=3)
    assert waiter.poll() is None
    h100.cli("release", *h100.grant_ids())
    assert waiter.finish().returncode == 0


def test_a_recalled_command_does_not_linger(h100):
    batch = job(h100, "--linger", "5m", "--", *RESTARTS)
    batch.line()
    assert [preempt(h100)["id"]] == h100.grant_ids()


def test_flags_that_cannot_work_are_named(h100):
    assert names(
        refused(h100, "--preemptible", "--grace", "1h", "--", "true"), "--grace: 1h", "10m"
    )
