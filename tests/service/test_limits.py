"""Each limit gives a quick and clear answer, and no client can stop the others."""

import contextlib
import errno
import os
import resource
import signal
import socket
import threading

import grpc
import pytest

from harness import Api, GiB, MiB, eventually, rpc_error
from harness.commands import names
from harness.paths import SANITIZED
from harness.users import ALICE, BOB, as_user, call_as, needs_root

TIGHT = "[defaults]\nmax_active_attempts = 1\n"


@pytest.fixture
def connect(host):
    """Makes bare connections, which say nothing and stay open until the test ends."""
    with contextlib.ExitStack() as stack:

        def one():
            connection = stack.enter_context(socket.socket(socket.AF_UNIX))
            connection.connect(str(host.socket))
            return connection

        yield one


def lease(host, *words, **options):
    return host.json("acquire", "--mem", "1GiB", "--ttl", "1h", *words, **options)


def test_a_user_past_the_connection_limit_is_told_so_until_one_closes(host, connect):
    host.start(config="[limits]\nconnections_per_user = 3")
    held = [connect() for _ in range(3)]
    assert names(host.cli("status", status=1).stderr, "3 connections", "user")
    held[0].close()
    host.await_serving()


def test_connections_that_have_closed_do_not_count(host):
    host.start(config="[limits]\nconnections_per_user = 4")
    for _ in range(30):
        host.cli("grants")


def test_the_total_of_connections_does_not_shut_out_an_admin(shared):
    host = shared.start(config="[limits]\nconnections = 2")
    for _ in range(2):
        host.spawn("gpuadmit", "events", "--follow", **as_user(ALICE)).line()
    assert "2 connections" in host.cli("status", status=1, **as_user(BOB)).stderr
    host.cli("drain", 0)


@pytest.mark.parametrize("key", ["waiters", "waiters_per_user"])
def test_a_full_queue_refuses_at_once(host, key):
    host.start(config=f"{TIGHT}[limits]\n{key} = 2")
    host.grant("1GiB")
    first, _ = host.waiter("1GiB"), host.waiter("1GiB")
    assert host.refusal("1GiB", "--wait", "1h")["reason"] == "QUEUE_FULL"
    first.die()
    eventually(lambda: len(host.waiters()) == 1)
    host.waiter("1GiB")


@pytest.mark.parametrize("key", ["grants", "grants_per_user"])
def test_past_the_limit_of_grants_one_must_end_first(host, key):
    host.start(config=f"[limits]\n{key} = 2")
    first, _ = host.grant("1GiB"), host.grant("1GiB")
    refusal = host.refusal("1GiB")
    assert refusal["reason"] == "QUOTA"
    assert "2 grants" in refusal["message"]
    host.cli("release", first["id"])
    host.grant("1GiB")


def test_one_users_limits_leave_room_for_another(shared):
    host = shared.start(config="[limits]\ngrants_per_user = 1\nconnections_per_user = 2")
    lease(host, **as_user(ALICE))
    assert lease(host, status=3, **as_user(ALICE))["refusal"]["reason"] == "QUOTA"
    for _ in range(2):
        host.spawn("gpuadmit", "events", "--follow", **as_user(ALICE)).line()
    host.cli("status", status=1, **as_user(ALICE))
    assert lease(host, **as_user(BOB))["grant"]["uid"] == BOB


def test_a_user_past_the_limit_of_watchers_is_told_so_until_one_leaves(host):
    host.start(config="[limits]\nwatchers_per_user = 2")
    grant_id = host.grant("1GiB")["id"]
    streams = [host.api.WatchGrant(grant_id=grant_id) for _ in range(2)]
    assert [next(stream).grant.id for stream in streams] == [grant_id] * 2
    with rpc_error("RESOURCE_EXHAUSTED", "2 watchers"):
        next(host.api.WatchGrant(grant_id=grant_id))
    streams[0].cancel()

    def watches():
        with contextlib.suppress(grpc.RpcError):
            return next(host.api.WatchGrant(grant_id=grant_id))

    eventually(watches)


@needs_root
def test_the_total_of_watchers_binds_other_users(host):
    host.start(config="[limits]\nwatchers = 1")
    grant_id = host.grant("1GiB")["id"]
    stream = host.api.WatchGrant(grant_id=grant_id)
    next(stream)
    [(code, message)] = call_as(host, BOB, ("WatchGrant", {"grant_id": grant_id}))
    assert (code, "1 watchers" in message) == ("RESOURCE_EXHAUSTED", True)


@pytest.mark.parametrize("key", ["request_ids", "request_ids_per_user"])
def test_only_the_oldest_request_ids_are_forgotten(host, key):
    host.start(config=f"[limits]\n{key} = 2")
    for name in "abc":
        host.api.Release(grant_id=host.api.Acquire(bytes=MiB, request_id=name).grant.id)
    host.restart()
    answers = [host.api.Acquire(bytes=MiB, request_id=name) for name in "cba"]
    assert [answer.WhichOneof("answer") for answer in answers] == ["refusal", "refusal", "grant"]


def test_only_the_newest_events_are_kept(host):
    host.start(config="[limits]\nevents = 10")
    for _ in range(30):
        last = host.api.Acquire(bytes=MiB).grant.id
        host.api.Release(grant_id=last)
    eventually(lambda: len(host.events()) == 10)
    newest = host.events()[-1]
    assert (newest["subject"]["grant_id"], newest["sequence"] > 60) == (last, True)


@pytest.mark.parametrize(("field", "most"), [("label", 256), ("request_id", 128)])
def test_a_text_may_have_its_stated_size_and_no_more(h100, field, most):
    assert getattr(h100.api.Acquire(bytes=MiB, **{field: "x" * most}).grant, field) == "x" * most
    with rpc_error("INVALID_ARGUMENT", f"{field}: has {most + 1} bytes"):
        h100.api.Acquire(bytes=MiB, **{field: "x" * (most + 1)})


def test_an_oversized_or_garbled_message_harms_only_its_own_call(h100):
    with rpc_error("RESOURCE_EXHAUSTED", "65536"):
        h100.api.Acquire(bytes=MiB, label="x" * 65536)
    with pytest.raises(grpc.RpcError):
        h100.api.channel.unary_unary("/gpuadmit.v1.Admission/Acquire")(b"\xff\xff", timeout=30)
    assert h100.api.Acquire(bytes=MiB).grant.bytes == MiB


def test_a_client_that_does_not_speak_grpc_is_cut_off(h100, connect):
    connection = connect()
    connection.sendall(b"GET /metrics HTTP/1.1\r\n\r\n")
    connection.settimeout(30)
    while connection.recv(4096):
        pass
    assert h100.grant("1GiB")


def test_a_release_gets_through_a_flood_of_requests(h100):
    grants = [h100.grant("1GiB")["id"] for _ in range(5)]
    answered, done = [], threading.Event()

    def flood():
        with contextlib.closing(Api(h100.socket)) as api:
            while not done.is_set():
                calls = [api.future("Acquire", bytes=75 * GiB + 900 * MiB) for _ in range(500)]
                answered.extend(call.result() for call in calls)

    thread = threading.Thread(target=flood)
    thread.start()
    try:
        eventually(lambda: answered)
        for grant in grants:
            h100.cli("release", grant)
        assert thread.is_alive()
    finally:
        done.set()
        thread.join()
    assert not set(grants) & set(h100.grant_ids())


def test_a_client_that_stops_reading_its_stream_holds_nobody_up(h100):
    stalled = h100.spawn(
        "gpuadmit", "run", "--mem", "1GiB", "--label", "x" * 256, "sh", "-c", "echo; read line"
    )
    stalled.line()
    [grant_id] = h100.grant_ids()
    unread = h100.api.WatchGrant(grant_id=grant_id)
    next(unread)
    os.killpg(stalled.pid, signal.SIGSTOP)

    # More changes than the socket has room for.
    for size in range(1, 1501):
        assert h100.api.Resize(grant_id=grant_id, bytes=GiB - size).grant.bytes == GiB - size
    h100.cli("release", grant_id)
    *_, last = unread
    assert last.grant.ending.reason == last.grant.ending.RELEASED
    h100.stop()


def test_more_connections_than_descriptors_stop_nobody_who_is_connected(host, connect):
    host.start(prefix=("prlimit", "--nofile=128"))
    grant = host.api.Acquire(bytes=GiB).grant
    crowd = [connect() for _ in range(200)]
    assert host.api.Release(grant_id=grant.id).released
    assert host.api.Acquire(bytes=GiB, pid=host.idler().pid).grant.bytes == GiB
    for connection in crowd:
        connection.close()
    host.await_serving()


def test_a_user_who_reconnects_in_a_loop_does_not_keep_others_in_the_backlog(shared):
    # Served in turn, these connections would need each descriptor number fifty times over.
    host = shared.start(prefix=("prlimit", "--nofile=128"))
    script = f"""if True:
        import socket
        for _ in range(3200):
            with socket.socket(socket.AF_UNIX) as connection:
                connection.connect("{host.socket}")"""
    host.run("python3", "-c", script, **as_user(ALICE))
    assert lease(host, **as_user(BOB))["grant"]["uid"] == BOB


@pytest.mark.skipif(SANITIZED, reason="UBSan needs a descriptor to check a virtual call")
def test_running_out_of_descriptors_is_survived(h100):
    pid = h100.daemon.pid
    grant = h100.api.Acquire(bytes=GiB).grant
    limits = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    # The lowest free number is 3 or more, so nothing can be opened.
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (3, limits[1]))

    newcomer = h100.spawn("gpuadmit", "acquire", "--mem", "1GiB", "--ttl", "1h")
    with rpc_error("RESOURCE_EXHAUSTED", os.strerror(errno.EMFILE)):
        h100.api.Acquire(bytes=GiB, pid=h100.idler().pid)
    assert h100.api.Release(grant_id=grant.id).released

    resource.prlimit(pid, resource.RLIMIT_NOFILE, limits)
    assert newcomer.finish().returncode == 0
    assert h100.grant("1GiB")


def test_holders_cannot_take_the_descriptors_that_connections_and_the_probe_need(host):
    host.start(prefix=("prlimit", "--nofile=128"))
    for _ in range(48):
        assert host.api.Acquire(bytes=MiB, pid=host.idler().pid).grant.id
    with rpc_error("RESOURCE_EXHAUSTED", "watches 48 processes"):
        host.api.Acquire(bytes=MiB, pid=host.idler().pid)
    host.cli("detach")
    host.cli("attach")
    host.await_device(health="HEALTHY")
    host.cli("release", host.grant_ids()[0])
    assert len(host.grants()) == 47
