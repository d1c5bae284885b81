"""Engines, GPUs, daemons and `serve` itself, when they fail, stop or are reloaded."""

import errno
import http.client
import os
import signal
import socket
import time

import pytest

from harness import eventually, gpu, machine
from harness.commands import names, state_of
from harness.namespaces import loopback_only


def test_a_failed_start_gives_the_engine_s_last_lines_as_text(host, serve):
    served = serve({"a": "8GiB"})
    served.touch("a.fails_start")
    assert served.begin("a").reply().error(502, "engine_failed") == (
        "a: its engine has exited with status 1. Its last lines:\n"
        "loading weights\nerror: no such file \\x1b[31mweights.bin"
    )
    served.await_states(a="failed")
    assert host.grants() == []
    assert "[a] loading weights\n" in served.log()
    assert "\x1b" not in served.log()


def test_starts_that_fail_again_and_again_are_spaced_out_until_one_succeeds(serve):
    served = serve({"a": "8GiB"})
    fault, began = served.touch("a.fails_start"), time.monotonic()
    pauses = [served.begin("a").reply().headers["Retry-After"] for _ in range(3)]
    assert pauses == [None, "1", "2"]
    fault.unlink()
    served.ask("a")
    assert time.monotonic() - began > 3
    assert served.metric("failures_total", "a") == 3


def test_a_missing_program_recalls_nobody_and_spares_the_other_models(serve):
    served = serve({"a": "50GiB", "b": {"mem": "50GiB", "command": ["no-such-engine", "{port}"]}})
    served.ask("a")
    served.await_idle("a")
    assert "no-such-engine" in served.begin("b").reply().error(502, "engine_failed")
    assert served.journal() == ["a started"]


def test_an_engine_that_is_never_ready_is_stopped_at_its_start_timeout(serve):
    served = serve({"a": {"mem": "8GiB", "start_timeout": "2s"}})
    served.touch("a.unready")
    message = served.begin("a").reply().error(502, "engine_failed")
    assert "start_timeout" in message
    eventually(lambda: not served.engines())


def test_an_engine_that_listens_beyond_its_one_address_gets_no_request(host, serve):
    prefix = loopback_only(host)
    served = serve({"a": {"mem": "8GiB", "flags": ["--host", "0.0.0.0"], "pinned": True}}, prefix)
    eventually(lambda: names(served.log(), "a stops", "every address"))
    assert "is ready" not in served.log()


def test_a_crash_fails_its_request_and_the_next_one_starts_the_engine_again(serve):
    served = serve({"a": "8GiB"})
    first = served.ask("a")["pid"]
    assert "illegal memory access" in served.begin("a", crash=1).reply().error(502, "engine_failed")
    assert served.ask("a")["pid"] != first


def test_a_stream_that_a_crash_cuts_short_does_not_look_whole(serve):
    with pytest.raises(http.client.IncompleteRead):
        serve({"a": "8GiB"}).begin("a", stream=0, crash=1).reply()


def test_an_idle_engine_that_dies_frees_its_memory_and_only_a_pinned_one_returns(host, serve):
    served = serve({"a": "8GiB", "pinned": {"mem": "8GiB", "pinned": True}})
    for name in ("a", "pinned"):
        os.kill(served.ask(name)["pid"], signal.SIGKILL)
    served.await_entry("pinned started", 2)
    served.await_states(a="failed", pinned="ready")
    assert [grant["label"] for grant in host.grants()] == ["pinned"]


def test_an_engine_that_ignores_sigterm_is_killed_for_the_next_model(serve):
    served = serve({"a": "50GiB", "b": "50GiB"})
    served.touch("a.ignores_sigterm")
    first = served.ask("a")["pid"]
    served.ask("b")
    assert state_of(first) is None


def test_a_gpu_fault_moves_the_model_to_another_gpu(host, served):
    host.start(machine(gpu(), gpu()))
    first = served.start({"a": "8GiB"}).ask("a")
    host.sim("xid", first["gpu"], 79)
    served.await_entry("a started", 2)
    assert served.ask("a")["gpu"] != first["gpu"]
    assert state_of(first["pid"]) is None


def test_a_restart_of_the_daemon_disturbs_nothing(host, serve):
    served = serve({"a": "50GiB", "b": "50GiB"})
    held, other = served.hold("a"), served.begin("b")
    eventually(host.waiters)
    grants = host.grant_ids()
    host.crash()
    first = served.ask("a")["pid"]
    host.start()
    assert (served.ask("a")["pid"], host.grant_ids()) == (first, grants)
    served.touch("go")
    assert (held.reply().status, other.reply().status) == (200, 200)


def test_a_request_waits_for_a_daemon_that_starts_after_serve(host, served):
    call = served.start({"a": "8GiB"}).begin("a")
    served.await_states(a="waiting")
    assert str(host.socket) in served.log()
    host.start()
    assert call.reply().status == 200


def test_a_grant_that_an_admin_releases_stops_its_engine_after_the_request(host, serve):
    served = serve({"a": "8GiB"})
    held = served.hold("a")
    host.cli("release", served.grant("a")["id"])
    served.touch("go")
    assert held.reply().status == 200
    served.await_entry("a stopped")
    served.ask("a")
    assert served.grant("a")


def test_a_killed_serve_leaves_no_engine_no_grant_and_no_waiter(host, serve):
    served = serve({"a": "30GiB", "b": "30GiB", "c": "60GiB"})
    served.touch("b.slow_start")
    calls = [served.hold("a"), served.begin("b")]
    served.await_entry("b started")
    calls.append(served.begin("c"))
    eventually(host.waiters)
    served.process.end()
    eventually(lambda: not served.engines())
    assert (host.grants(), host.waiters()) == ([], [])
    assert host.grant("76GiB", "--wait", "30s")


def test_a_killed_keeper_takes_its_engine_with_it(serve):
    served = serve({"a": "8GiB"})
    served.ask("a")
    os.kill(served.grant("a")["pid"], signal.SIGKILL)
    eventually(lambda: not served.engines())
    assert served.ask("a")


def is_refused(served):
    try:
        served.connect().close()
    except ConnectionError:
        return True
    return False


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_lets_requests_finish_even_those_that_wait(host, serve, number):
    served = serve({"a": "50GiB", "b": "50GiB"})
    held, waiting, silent = served.hold("a"), served.begin("b"), served.connect()
    served.await_waiting("b", 1)
    os.killpg(served.process.pid, number)
    eventually(lambda: is_refused(served))
    served.touch("go")
    assert (held.reply().status, waiting.reply().status) == (200, 200)
    assert served.process.wait(30) == 0
    assert (silent.recv(1), served.engines(), host.grants()) == (b"", [], [])


def test_a_second_signal_stops_at_once(serve):
    served = serve({"a": "8GiB"})
    _held = served.hold("a")
    served.process.terminate()
    eventually(lambda: is_refused(served))
    served.process.terminate()
    assert served.process.wait(30) == 1
    served.await_entry("a stopped")


def test_a_reload_leaves_unchanged_models_running_and_cuts_no_request(serve):
    served = serve(dict.fromkeys(["same", "changed", "removed"], "8GiB"))
    same = served.ask("same")["pid"]
    held = [served.hold("changed"), served.hold("removed")]
    served.reload({"same": {"mem": "8GiB", "aliases": ["old"]}, "changed": "9GiB", "new": "8GiB"})
    assert list(served.states()) == ["same", "changed", "new"]
    assert served.ask("old")["pid"] == same
    served.begin("removed").reply().error(404, "model_not_found")
    after = served.begin("changed")
    served.await_waiting("changed", 1)
    served.touch("go")
    before = [call.reply().json()["pid"] for call in held]
    assert after.reply().json()["pid"] not in before
    assert served.grant("changed")["bytes"] == 9 << 30
    served.await_entry("removed stopped")
    assert served.ask("new")


@pytest.mark.parametrize(
    ("models", "settings", "cause"),
    [
        ({"a": {"mem": "8GiB", "command": ["typo", "{port}"]}}, {}, "cannot run typo"),
        ({"a": "8 gigs"}, {}, "models.a.mem"),
        ({"a": "9GiB"}, {"listen": "[::1]:1"}, "a restart"),
    ],
)
def test_a_reload_of_a_bad_file_changes_nothing(serve, models, settings, cause):
    served = serve({"a": "8GiB"})
    first = served.ask("a")["pid"]
    served.write(models, **settings)
    served.process.send_signal(signal.SIGHUP)
    eventually(lambda: cause in served.log().partition("was not reloaded")[2])
    assert served.ask("a")["pid"] == first


def test_a_wait_for_an_old_engine_s_requests_ends_with_that_cause(serve):
    served = serve({"a": "8GiB"})
    _held = served.hold("a")
    served.reload({"a": "9GiB"}, wait="100ms")
    message = served.begin("a").reply().error(503, "wait_elapsed")
    assert names(message, "settings", "in flight", "100ms (wait)")


def test_an_engine_inherits_no_descriptor_of_serve(serve):
    lists = {"mem": "8GiB", "command": ["sh", "-c", "echo $(ls /proc/self/fd); exit 1", "{port}"]}
    served = serve({"a": lists})
    _others = [served.connect() for _ in range(3)]
    # The last is that of the listing itself.
    assert served.begin("a").reply().error(502, "engine_failed").endswith("\n0 1 2 3")


def test_a_port_that_is_taken_is_named(h100, served):
    served.write({"a": {"mem": "8GiB", "pinned": True}})
    with socket.create_server(("127.0.0.1", served.port)):
        said = h100.cli("serve", served.file, status=1).stderr
    assert names(said, "127.0.0.1", served.port, os.strerror(errno.EADDRINUSE))
    assert served.journal() == []


def test_a_model_whose_grant_is_recalled_for_good_finishes_its_request_and_starts_anew(host, serve):
    served = serve({"a": {"mem": "8GiB", "pinned": True}})
    call = served.hold("a")
    old = served.grant("a")["id"]
    host.cli("recall", old)
    served.touch("go")
    assert call.reply().status == 200
    eventually(lambda: old not in host.grant_ids())
    served.ask("a")
    assert names(served.log(), "recalled", "a request to stop")
