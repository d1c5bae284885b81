"""Models that yield by sleeping."""

import pytest

from harness import GiB, MiB, eventually, gpu, machine

KEPT = 1500 * MiB


def sleeper(mem="50GiB", kind="vllm", **keys):
    return {"mem": mem, "kind": kind, "sleep": True} | keys


@pytest.mark.parametrize("enforce", [False, True])
@pytest.mark.parametrize("kind", ["vllm", "sglang"])
def test_two_sleepers_take_turns_and_keep_what_they_are_measured_to(serve, kind, enforce):
    served = serve({"a": sleeper(kind=kind), "b": sleeper(kind=kind)}, enforce=enforce)
    pids = [served.ask(name)["pid"] for name in "abab"]
    assert pids[:2] == pids[2:]
    assert served.states() == {"a": "asleep", "b": "ready"}
    assert (served.grant("a")["bytes"], served.grant("b")["bytes"]) == (KEPT, 50 * GiB)
    assert served.journal() == [
        *("a started", "a slept", "b started"),
        *("b slept", "a woke", "a slept", "b woke"),
    ]
    assert (served.metric("cold_starts_total", "a"), served.metric("wakes_total", "a")) == (1, 1)


def test_a_sleeper_is_recalled_whole_for_a_job_that_needs_the_rest(host, serve):
    served = serve({"a": sleeper(idle_timeout="50ms")})
    served.ask("a")
    served.await_states(a="asleep")
    host.grant("76GiB", "--wait", "30s")
    assert served.journal() == ["a started", "a slept", "a stopped"]


def test_a_sleeper_that_keeps_more_than_it_offered_stops_if_that_is_in_the_way(serve):
    served = serve({"a": sleeper(env={"KEEPS": 30 * GiB}), "b": "60GiB"})
    served.ask("a")
    served.ask("b")
    assert served.journal() == ["a started", "a slept", "a stopped", "b started"]


@pytest.mark.parametrize(
    ("fault", "cause"), [("fails_sleep", "answered 500"), ("keeps_all", "uses 50.0 GiB")]
)
def test_a_failed_sleep_falls_back_to_a_stop(serve, fault, cause):
    served = serve({"a": sleeper(), "b": "50GiB"})
    served.touch(f"a.{fault}")
    first = served.ask("a")["pid"]
    served.ask("b")
    assert served.states() == {"a": "stopped", "b": "ready"}
    assert cause in served.log()
    assert served.ask("a")["pid"] != first


def test_a_failed_wake_falls_back_to_a_fresh_start_for_the_same_request(serve):
    served = serve({"a": sleeper(idle_timeout="50ms")})
    first = served.ask("a")["pid"]
    served.await_states(a="asleep")
    served.touch("a.fails_wake")
    assert served.ask("a")["pid"] != first
    assert "/wake_up answered 500" in served.log()


def test_a_request_that_comes_as_it_falls_asleep_waits_and_wakes_it(serve):
    served = serve({"a": sleeper(idle_timeout="50ms")})
    slow = served.touch("a.slow_sleep")
    first = served.ask("a")["pid"]
    served.await_states(a="unloading")
    call = served.begin("a")
    served.await_waiting("a", 1)
    slow.unlink()
    assert call.reply().json()["pid"] == first


def test_a_sleeper_waits_for_its_memory_and_sleeps_on_if_its_client_leaves(host, serve):
    served = serve({"a": sleeper()})
    first, job = served.ask("a")["pid"], host.idler()
    host.grant("60GiB", "--wait", "30s", holder=job)
    call = served.begin("a")
    eventually(host.waiters)
    call.connection.close()
    served.await_states(a="asleep")
    assert (host.waiters(), served.grant("a")["bytes"]) == ([], KEPT)
    call = served.begin("a")
    eventually(host.waiters)
    assert "a woke" not in served.journal()
    host.end(job)
    assert call.reply().json()["pid"] == first


def test_a_sleeper_whose_gpu_is_taken_starts_afresh_on_one_that_has_room(host, served):
    host.start(machine(gpu(), gpu()))
    first = served.start({"a": sleeper()}).ask("a")["gpu"]
    host.grant("60GiB", "--device", first, "--wait", "30s")
    assert served.ask("a")["gpu"] != first


def test_sleepers_stop_when_the_host_is_short_of_memory(serve):
    served = serve({"a": sleeper(), "b": "50GiB"}, host_floor="1000TiB")
    served.ask("a")
    served.ask("b")
    served.await_states(a="stopped", b="ready")
    assert "host_floor" in served.log()


def test_a_sleeper_that_waits_to_wake_does_not_block_a_model_that_needs_what_it_keeps(host, serve):
    served = serve({"a": sleeper(), "whole": "76GiB"}, turn="200ms")
    served.ask("a")
    job = host.idler()
    host.grant("60GiB", "--wait", "30s", holder=job)
    whole = served.begin("whole")
    eventually(host.waiters)
    again = served.begin("a")
    served.await_waiting("a", 1)
    host.end(job)
    assert (whole.reply().status, again.reply().status) == (200, 200)


def test_the_routes_come_from_the_table_of_engines(host, serve):
    table = '[vllm]\nsleep_path = "/nap"\nasleep_path = "/is_sleeping"\n'
    host.env["GPUADMIT_ENGINES"] = str(host.write("engines.toml", table))
    served = serve({"a": sleeper()})
    served.post("{}", "/models/a/nap").error(403, "private_route")
    assert served.post("{}", "/models/a/sleep").json()["path"] == "/sleep"
