"""What `gpuadmit run` tells systemd in a unit of Type=notify. tests/real/ has systemd itself."""

import signal
import socket
import struct
import sys

import pytest

from harness import eventually
from harness.commands import program, run
from harness.processes import PATIENCE_S

EXTEND = "EXTEND_TIMEOUT_USEC="
CREDENTIALS = struct.Struct("iII")
# Longer than the pause between two extensions. On a slow machine it can only make a test pass.
SILENCE_S = 1.5


class Inbox:
    """A unit's NOTIFY_SOCKET, which notes who has sent each line."""

    def __init__(self, name):
        self.env = {"NOTIFY_SOCKET": name}
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        self.socket.bind("\0" + name[1:] if name.startswith("@") else name)
        self.lines, self.senders = [], set()

    def receive(self, timeout=PATIENCE_S):
        self.socket.settimeout(timeout)
        data, ((_, _, sender),), _, _ = self.socket.recvmsg(4096, socket.CMSG_SPACE(12))
        self.senders.add(CREDENTIALS.unpack(sender)[0])
        self.lines += data.decode().splitlines()
        return data.decode()

    def expect(self, text):
        """The next message that has `text` in it."""
        return eventually(lambda: text in (message := self.receive()) and message)

    def falls_silent(self):
        try:
            return not self.receive(SILENCE_S)
        except TimeoutError:
            return True

    def expect_patience(self):
        """Some seconds in which the start is put off, and is not over."""
        for _ in range(3):
            assert int(self.expect(EXTEND).removeprefix(EXTEND)) >= 10_000_000
        assert "READY=1" not in self.lines


@pytest.fixture
def inbox(host, request):
    inbox = Inbox(getattr(request, "param", "") + str(host.folder / "notify"))
    yield inbox
    inbox.socket.close()


@pytest.mark.parametrize("inbox", ["", "@"], ids=["path", "abstract"], indirect=True)
def test_the_main_process_reports_the_wait_the_start_and_readiness(h100, inbox, health):
    blocker = h100.grant("70GiB")
    engine = (program(h100, "vllm"), "serve", "model", "--port", health.port)
    service = run(h100, "--", *engine, mem="40GiB", env=inbox.env)
    inbox.expect("STATUS=Waiting")
    inbox.expect_patience()

    h100.cli("release", blocker["id"])
    starting = inbox.expect("STATUS=Starting")
    (grant_id,) = h100.grant_ids()
    assert starting.endswith(grant_id)
    inbox.expect_patience()

    health.status = 200
    assert grant_id in inbox.expect("READY=1")
    # From here on an extension would put off the unit's RuntimeMaxSec.
    assert inbox.falls_silent()
    assert inbox.senders == {service.pid}


def test_the_start_is_put_off_at_the_gate_for_longer_than_its_own_gate_timeout(h100, inbox):
    first = run(h100, "--gate", "--", program(h100, "first"))
    first.line()
    run(h100, "--gate-timeout", "1s", "--", program(h100, "second"), env=inbox.env)
    eventually(lambda: len(h100.grants()) == 2)
    inbox.expect_patience()
    first.finish()
    inbox.expect("STATUS=Starting")


def test_an_enforced_engine_skips_the_gate_and_is_still_awaited(h100, inbox, health):
    engine = (program(h100, "vllm"), "serve", "model", "--port", health.port)
    run(h100, "--enforce", "--", *engine, mem="8GiB", env=inbox.env).line()
    inbox.expect_patience()
    assert h100.gates() == ["NONE"]
    health.status = 200
    inbox.expect("READY=1")


def test_a_gated_command_is_ready_when_it_says_so(h100, inbox):
    script = 'read line && gpuadmit ready "$GPUADMIT_GRANT_ID" && exec cat'
    service = run(h100, "--gate", "--", "sh", "-c", script, env=inbox.env)
    inbox.expect("STATUS=Starting")
    inbox.expect_patience()
    service.tell("now")
    inbox.expect("READY=1")
    assert inbox.senders == {service.pid}


def test_after_the_gate_timeout_systemd_decides_and_a_late_answer_counts(h100, inbox, health):
    url = f"http://127.0.0.1:{health.port}/"
    run(h100, "--gate-timeout", "1s", "--ready-url", url, "--", "cat", env=inbox.env)
    inbox.expect("STATUS=Starting")
    eventually(lambda: h100.grants()[0]["gate"] != "STARTING")
    eventually(inbox.falls_silent)
    assert "READY=1" not in inbox.lines
    health.status = 200
    inbox.expect("READY=1")


def test_a_stop_is_not_put_off_though_the_command_ignores_it(h100, inbox):
    script = "trap 'echo ignored' TERM; echo up; while :; do sleep 0.1; done"
    job = run(h100, "--gate", "--", "sh", "-c", script, env=inbox.env)
    job.line()
    inbox.expect("STATUS=Starting")
    job.terminate()
    assert job.line() == "ignored"
    eventually(inbox.falls_silent)


def test_any_other_command_is_ready_at_once_however_short_it_is(h100, inbox):
    run(h100, "--", "true", env=inbox.env).finish()
    inbox.expect("READY=1")


@pytest.mark.parametrize(
    ("words", "status"),
    [(["--wait", "0", "--", "true"], 125), (["--", "./absent"], 127)],
    ids=["refused", "not found"],
)
def test_a_command_that_does_not_start_is_never_ready(h100, inbox, words, status):
    h100.grant("70GiB")
    assert run(h100, *words, mem="40GiB", env=inbox.env).finish().returncode == status
    eventually(inbox.falls_silent)
    assert "READY=1" not in inbox.lines


def test_a_unit_that_is_stopped_while_it_waits_leaves_the_queue(h100, inbox):
    h100.grant("70GiB")
    service = run(h100, "--", "true", mem="40GiB", env=inbox.env)
    eventually(h100.waiters)
    service.terminate()
    assert service.finish().returncode == -signal.SIGTERM
    eventually(lambda: not h100.waiters())


def test_no_notify_leaves_the_socket_to_the_command(h100, inbox):
    script = "import os, socket as s\n"
    script += "s.socket(s.AF_UNIX, s.SOCK_DGRAM).sendto(b'READY=1', os.environ['NOTIFY_SOCKET'])"
    service = run(h100, "--no-notify", "--", sys.executable, "-IS", "-c", script, env=inbox.env)
    assert service.finish().returncode == 0
    eventually(inbox.falls_silent)
    assert inbox.lines == ["READY=1"]
    assert service.pid not in inbox.senders


@pytest.mark.parametrize("name", ["absent", "x" * 200])
def test_a_socket_that_cannot_be_reached_does_not_hinder_the_command(h100, name):
    env = {"NOTIFY_SOCKET": str(h100.folder / name)}
    assert run(h100, "--", "echo", "ran", env=env).finish().stdout == "ran\n"
