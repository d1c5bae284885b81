"""What both libraries do with a daemon that is absent, stops or hangs."""

import errno
import os
import shutil
import signal
import socket
import time

import pytest

from harness import GiB, eventually
from harness.commands import is_silent, names
from harness.workers import LossyLink, ending_in, kind_of


@pytest.fixture
def link(h100):
    link = LossyLink(h100)
    yield link
    link.close()


def test_with_no_daemon_a_call_fails_at_once_and_names_the_socket(host, start_worker):
    worker = start_worker(patience="1h")
    answer = worker.ask("acquire 1GiB wait=1h")
    assert kind_of(answer) == "NoDaemon"
    assert names(answer, host.socket, os.strerror(errno.ENOENT), "gpuadmitd")
    host.start().crash()
    answer = worker.ask("status")
    assert kind_of(answer) == "NoDaemon"
    assert names(answer, host.socket, os.strerror(errno.ECONNREFUSED))
    host.start()
    assert worker.ask("acquire 1GiB").startswith("ok")


def test_a_full_backlog_is_a_busy_daemon_and_not_a_missing_one(h100, start_worker):
    path = h100.folder / "busy"
    worker = start_worker(GPUADMIT_SOCKET=str(path))
    assert worker.ask("unreserve") == "ok"
    with socket.socket(socket.AF_UNIX) as listener, socket.socket(socket.AF_UNIX) as first:
        listener.bind(str(path))
        listener.listen(0)
        first.connect(str(path))
        worker.tell("status")
        assert is_silent(worker, for_seconds=0.3)
        h100.socket.replace(path)
    assert worker.line().startswith("ok")


def test_a_socket_path_may_be_odd_but_not_too_long(h100, start_worker):
    odd = h100.folder / "a b%41?#é"
    odd.symlink_to(h100.socket)
    assert start_worker(GPUADMIT_SOCKET=str(odd)).ask("status").startswith("ok")
    answer = start_worker(GPUADMIT_SOCKET=str(h100.folder / ("x" * 108))).ask("status")
    assert (kind_of(answer), "socket path" in answer) == ("InvalidArgument", True)


@pytest.mark.parametrize("leave", ["crash", "stop"])
def test_a_waiter_keeps_its_request_id_and_place_through_a_restart(h100, worker, leave):
    first = h100.grant("60GiB")
    worker.tell("acquire 50GiB wait=1h")
    eventually(h100.waiters)
    h100.waiter("50GiB")
    before = [waiter["request_id"] for waiter in h100.waiters()]
    getattr(h100, leave)()
    h100.start()
    assert [waiter["request_id"] for waiter in h100.waiters()] == before
    h100.cli("release", first["id"])
    assert worker.line().startswith("ok")
    assert [grant["request_id"] for grant in h100.grants()] == before[:1]


def lose_the_reply(host, link, worker):
    assert worker.ask("acquire 1GiB").startswith("ok")
    assert worker.ask("drop") == "ok"
    link.deaf = True
    worker.tell("acquire 10GiB devices=0")
    return eventually(host.grant_ids)


def test_a_reply_that_was_lost_in_a_crash_does_not_grant_twice(h100, link, start_worker):
    worker = start_worker(GPUADMIT_SOCKET=str(link.path))
    granted = lose_the_reply(h100, link, worker)
    h100.restart()
    assert worker.line().split()[1:2] == granted == h100.grant_ids()


def test_a_grant_that_its_caller_gave_up_on_is_released_later(h100, link, start_worker):
    worker = start_worker("50ms", GPUADMIT_SOCKET=str(link.path))
    lose_the_reply(h100, link, worker)
    h100.crash()
    assert worker.line().startswith("NoDaemon")
    h100.start()
    eventually(lambda: not h100.grants())


def test_cancelling_while_the_daemon_is_away_leaves_no_grant(h100, worker):
    first = h100.grant("10GiB", "--gate")
    worker.tell("acquire 10GiB gate=1")
    eventually(lambda: len(h100.grants()) == 2)
    h100.crash()
    worker.send_signal(signal.SIGINT)
    assert worker.line().startswith("Cancelled")
    h100.start()
    eventually(lambda: h100.grant_ids() == [first["id"]])


def test_a_daemon_that_stays_away_does_not_lengthen_a_wait(h100, start_worker):
    h100.grant("60GiB")
    worker = start_worker(patience="50ms")
    worker.tell("acquire 50GiB wait=5s")
    eventually(lambda: any(waiter.waited_ms > 3000 for waiter in h100.api.ListGrants().waiters))
    h100.crash()
    crashed = time.monotonic()
    answer = worker.line()
    assert (kind_of(answer), str(h100.socket) in answer) == ("NoDaemon", True)
    assert time.monotonic() - crashed < 4.5


def test_a_grant_is_renewed_watched_and_resized_through_a_restart(h100, worker):
    ours = worker.ask("acquire 10GiB lease_only=1 ttl=1500ms").split()[1]
    assert worker.ask("watch") == "ok"
    h100.crash()
    worker.tell("resize 20GiB")
    h100.start()
    assert worker.line() == "ok"
    h100.api.Acquire(bytes=GiB, lease_only=True, ttl_ms=1600)
    eventually(lambda: len(h100.grants()) < 2)
    assert [(grant["id"], grant["bytes"]) for grant in h100.grants()] == [(ours, 20 * GiB)]
    h100.sim("xid", 0, 119)
    assert ending_in(worker.line(worker.stderr)) == "DEVICE_FAULTED"


def test_a_resize_that_a_stopping_daemon_turns_away_is_repeated(host, start_worker):
    host.start("h100", interval="10s")
    worker = start_worker()
    assert worker.ask("acquire 60GiB").startswith("ok")
    host.sim("hang", 0)
    other = host.api.Acquire(bytes=10 * GiB).grant
    host.api.Release(grant_id=other.id)
    # The released bytes are held back until a sample, so the growth waits for one.
    worker.tell("resize 70GiB")
    assert is_silent(worker, for_seconds=0.3)
    host.stop()
    host.sim("unhang", 0)
    host.start()
    assert worker.line() == "ok"


def test_a_shrink_that_got_no_answer_counts_as_made(h100, start_worker):
    worker = start_worker(patience="50ms")
    assert worker.ask("acquire 10GiB").startswith("ok")
    h100.crash()
    assert worker.ask("resize 20GiB").startswith("NoDaemon")
    assert worker.ask("bytes") == f"ok {10 * GiB}"
    assert worker.ask("resize 4GiB").startswith("NoDaemon")
    assert [worker.ask("reserve 4GiB"), worker.ask("reserve 1B")] == ["ok", "none"]
    h100.start()


@pytest.mark.parametrize(("line", "answer"), [("drop", "ok"), ("release", "NoDaemon")])
def test_a_release_that_the_daemon_missed_is_made_when_it_returns(h100, start_worker, line, answer):
    worker = start_worker(patience="50ms")
    assert worker.ask("acquire 10GiB").startswith("ok")
    h100.crash()
    assert worker.ask(line).startswith(answer)
    h100.start()
    eventually(lambda: not h100.grants())


def test_leaving_a_grants_scope_does_not_wait_for_a_hung_daemon(h100, worker):
    assert worker.ask("acquire 10GiB").startswith("ok")
    h100.daemon.send_signal(signal.SIGSTOP)
    try:
        assert worker.ask("drop") == "ok"
    finally:
        h100.daemon.send_signal(signal.SIGCONT)
    eventually(lambda: not h100.grants())


def test_a_worker_exits_while_the_daemon_is_away(h100, worker):
    assert worker.ask("acquire 10GiB ttl=30ms").startswith("ok")
    assert worker.ask("watch") == "ok"
    h100.crash()


def test_a_lease_that_a_new_ledger_has_never_heard_of_has_ended(h100, worker):
    assert worker.ask("acquire 10GiB ttl=100ms").startswith("ok")
    h100.stop()
    shutil.rmtree(h100.state)
    h100.start()

    def closed():
        return worker.ask("unreserve") == "ok" and worker.ask("reserve 1B") == "none"

    eventually(closed)
    assert worker.ask("watch") == "ok"
    told = worker.line(worker.stderr)
    assert (ending_in(told), "grant_id" in told) == ("REASON_UNSPECIFIED", True)
