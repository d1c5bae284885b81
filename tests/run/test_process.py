"""`gpuadmit run` as a wrapper: streams, exit statuses, signals and the terminal."""

import os
import shlex
import signal
from pathlib import Path

import pytest

from harness import eventually
from harness.commands import (
    Terminal,
    listener,
    names,
    program,
    refusal_of_run,
    refused,
    run,
    state_of,
)
from harness.processes import children_of


def test_the_command_has_the_callers_streams_and_gives_its_exit_status(h100):
    process = run(h100, "--", "sh", "-c", 'read line; echo "out $line"; echo err >&2; exit 42')
    assert process.ask("hello") == "out hello"
    done = process.finish()
    assert (done.returncode, done.stdout, done.stderr) == (42, "", "err\n")
    assert h100.grants() == []


def test_arguments_reach_the_command_unchanged(h100):
    words = ["a b", "", "--mem", "--", "--json", "$HOME", "{other}"]
    for dashes in (["--"], []):
        done = h100.cli("run", "--mem", "1GiB", *dashes, "printf", "[%s]", *words)
        assert done.stdout == "".join(f"[{word}]" for word in words)


def test_the_command_inherits_what_it_would_without_the_wrapper(h100):
    report = "sh -c 'ls /proc/$$/fd; grep -E \"^Sig(Blk|Ign)\" /proc/self/status'"
    script = f"trap '' HUP; exec 7</dev/null; \"$@\" {report} <&-"

    def inherited(*wrapper):
        *descriptors, _, blocked, _, ignored = h100.run(
            "sh", "-c", script, "sh", *wrapper
        ).stdout.split()
        # Above 31 are the C library's own signals, which posix_spawn sets as it likes.
        return descriptors, blocked, int(ignored, 16) & 0x7FFFFFFF

    assert inherited("gpuadmit", "run", "--mem", "1GiB", "--") == inherited()


def test_closed_streams_do_not_garble_the_exit_status(h100):
    h100.run("sh", "-c", "gpuadmit run --mem 1TiB -- true <&- >&- 2>&-", status=125)
    script = "gpuadmit run --mem 1GiB -- sh -c 'sleep 60 & exit 7' <&- >&- 2>&-; echo $?"
    assert h100.spawn("sh", "-c", script).line() == "7"


def test_a_command_that_cannot_run_gives_126_or_127_without_queueing(h100):
    h100.grant("76GiB")
    plain = h100.write("plain", "")
    for command, status in [("no-such-program", 127), ("", 127), (plain, 126), (h100.folder, 126)]:
        done = h100.cli("run", "--mem", "8GiB", "--", command, status=status)
        assert f"cannot run {command}" in done.stderr


def test_a_command_that_fails_to_start_gives_its_grant_back(h100):
    lost = program(h100, "lost", "#!/no/such/interpreter\n")
    h100.cli("run", "--mem", "1GiB", "--", lost, status=127)
    h100.cli("run", "--mem", "1GiB", "--", program(h100, "junk", b"\x7fELF\0"), status=126)
    assert len(h100.events("GRANTED")) == 2
    assert h100.grants() == []


def test_its_own_failures_give_125(h100):
    assert names(refused(h100), "command", "missing")
    assert "--bogus" in refused(h100, "--bogus", "--", "true")
    assert "unit" in refused(h100, "--", "true", mem="20")
    assert refusal_of_run(h100, "--", "true", mem="80GiB")["reason"] == "NEVER_FITS"
    nowhere = h100.folder / "nowhere"
    assert str(nowhere) in refused(h100, "--socket", nowhere, "--", "true")


@pytest.mark.parametrize("name", ["TERM", "KILL", "SEGV", "PIPE"])
def test_it_dies_of_the_signal_that_killed_the_command(h100, name):
    script = f"ulimit -c 0; kill -{name} $$"
    h100.cli("run", "--mem", "1GiB", "--", "sh", "-c", script, status=-signal.Signals["SIG" + name])


def test_signals_for_the_wrapper_reach_the_command(h100):
    process = run(h100, "--", *listener(h100))
    process.line()
    for name in ["HUP", "INT", "QUIT", "TERM", "USR1", "USR2", "ALRM", "ABRT", "WINCH"]:
        process.send_signal(signal.Signals["SIG" + name])
        assert process.line() == "SIG" + name


def test_a_signal_for_the_pid_that_the_grant_shows_reaches_the_command(h100):
    process = run(h100, "--", *listener(h100))
    process.line()
    os.kill(h100.grants()[0]["pid"], signal.SIGTERM)
    assert process.line() == "SIGTERM"


def test_a_signal_for_every_process_reaches_the_command_once(h100):
    """That is how systemd stops a service. A second SIGTERM makes a server drop its requests."""
    process = run(h100, "--", *listener(h100))
    command, keeper = int(process.line()), h100.grants()[0]["pid"]
    # The command takes its own first, or the kernel could merge a copy with it.
    os.kill(command, signal.SIGTERM)
    assert process.line() == "SIGTERM"
    os.kill(keeper, signal.SIGTERM)
    os.kill(process.pid, signal.SIGTERM)
    # These follow any copy of it, by each of the two ways that a copy could take.
    for pid in (process.pid, keeper):
        os.kill(pid, signal.SIGWINCH)
        assert process.line() == "SIGWINCH"


def test_a_signal_for_the_group_follows_a_command_that_has_left_it(h100):
    process = run(h100, "--", "setsid", "sh", "-c", "echo started; exec cat")
    process.line()
    os.killpg(process.pid, signal.SIGTERM)
    assert process.wait(30) == -signal.SIGTERM


def test_a_search_for_the_wrappers_command_line_does_not_find_the_keeper(h100):
    run(h100, "--", "sh", "-c", "echo started; exec cat").line()
    keeper = Path(f"/proc/{h100.grants()[0]['pid']}")
    assert (keeper / "cmdline").read_text().rstrip("\0") == "grant-keeper"
    assert (keeper / "comm").read_text() == "grant-keeper\n"


def test_an_ignored_signal_neither_ends_the_wait_nor_is_lost_to_the_command(h100):
    blocker = h100.grant("76GiB")
    process = h100.spawn("nohup", "gpuadmit", "run", "--mem", "8GiB", "--", *listener(h100))
    eventually(h100.waiters)
    process.send_signal(signal.SIGHUP)
    assert "waiting for" in process.line(process.stderr)
    h100.cli("release", blocker["id"])
    process.line()
    process.send_signal(signal.SIGHUP)
    assert process.line() == "SIGHUP"


def test_the_command_has_the_terminal_and_gets_one_interrupt(h100):
    with Terminal(h100, "gpuadmit", "run", "--mem", "1GiB", "--", *listener(h100)) as terminal:
        terminal.expect("\n")
        terminal.type("\x03")
        terminal.expect("SIGINT")
        terminal.process.send_signal(signal.SIGWINCH)
        assert "SIGINT" not in terminal.expect("SIGWINCH")


def test_a_hang_up_reaches_the_command(h100):
    command = ["sh", "-c", "echo started; exec sleep 60"]
    with Terminal(h100, "gpuadmit", "run", "--mem", "1GiB", "--", *command) as terminal:
        terminal.expect("started")
        terminal.hang_up()
        assert terminal.process.wait(30) == -signal.SIGHUP


def test_a_shell_can_stop_and_continue_the_job_which_keeps_its_grant(h100):
    script = program(h100, "ask", '#!/bin/sh\necho "pid $$."\nread line\necho "got $line"\nexit 9')
    with Terminal(h100, "bash", "--norc", "-i") as terminal:
        terminal.type(f"gpuadmit run --mem 1GiB -- {shlex.quote(str(script))}\n")
        terminal.expect("pid ")
        pid = int(terminal.expect("."))
        terminal.type("\x1a")
        terminal.expect("Stopped")
        eventually(lambda: state_of(pid) == "T")
        assert len(h100.grants()) == 1
        terminal.type('fg; echo "status $?"\n')
        eventually(lambda: state_of(pid) != "T")
        terminal.type("hello\n")
        terminal.expect("got hello")
        terminal.expect("status 9")


def test_a_shell_that_suspends_itself_gives_the_terminal_back_until_fg(h100):
    with Terminal(h100, "bash", "--norc", "-i") as terminal:
        terminal.type("PS1='inner> ' gpuadmit run --mem 1GiB -- bash --norc -i; PS1='outer> '\n")
        terminal.expect("outer> '")
        for _ in range(2):
            terminal.type('echo "in $GPUADMIT_GRANT_ID."; suspend\n')
            terminal.expect("in 1-1.")
            terminal.expect("Stopped")
            terminal.type('echo "out $GPUADMIT_GRANT_ID."\n')
            terminal.expect("out .")
            assert len(h100.grants()) == 1
            terminal.type('fg; echo "status $?"\n')
            eventually(lambda: os.tcgetpgrp(terminal.fd) in children_of(h100.grants()[0]["pid"]))
        terminal.type("exit 9\n")
        terminal.expect("status 9")


@pytest.mark.parametrize("ending", ["continue the command", "continue the wrapper", "kill"])
def test_the_wrapper_is_stopped_for_as_long_as_its_command_is(h100, ending):
    process = run(h100, "--", "sh", "-c", "echo $$; exec cat")
    command = int(process.line())
    os.kill(command, signal.SIGSTOP)
    eventually(lambda: state_of(process.pid) == "T")
    if ending == "kill":
        os.kill(command, signal.SIGKILL)
        assert process.wait(30) == -signal.SIGKILL
    else:
        os.kill(command if ending == "continue the command" else process.pid, signal.SIGCONT)
        assert process.ask("again") == "again"
        eventually(lambda: state_of(process.pid) != "T")
        assert process.finish().returncode == 0
