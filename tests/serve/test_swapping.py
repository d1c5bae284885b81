"""Which models are loaded, and when one gives way to another or to some other job."""

import time
from concurrent.futures import ThreadPoolExecutor

from harness import GiB, eventually, gpu, machine
from harness.commands import granted, is_silent, names
from harness.machines import instance_uuid

ONE_AT_A_TIME = dict.fromkeys("abc", "50GiB")
ROOM_FOR_TWO = dict.fromkeys("abc", "30GiB")


def test_many_requests_start_a_model_once_under_a_grant_of_its_own(host, serve):
    served = serve({"a": "20GiB", "b": "20GiB"})
    assert served.states() == {"a": "stopped", "b": "stopped"}
    assert host.grants() == []
    slow = served.touch("a.slow_start")
    calls = [served.begin("a") for _ in range(20)]
    served.await_waiting("a", 20)
    served.await_states(a="loading")
    slow.unlink()
    assert len({call.reply().json()["pid"] for call in calls}) == 1
    assert served.journal() == ["a started"]
    assert served.states() == {"a": "ready", "b": "stopped"}
    assert [(grant["label"], grant["bytes"]) for grant in host.grants()] == [("a", 20 * GiB)]
    eventually(lambda: served.grant("a")["devices"][0]["used_bytes"] == 20 * GiB)


def test_models_stay_loaded_until_the_memory_is_needed_and_the_least_asked_for_goes(serve):
    served = serve(ROOM_FOR_TWO)
    for name in "a" * 40 + "b":
        served.ask(name)
    served.await_idle("a", "b")
    eventually(lambda: served.grant("a")["idle"]["worth"] > served.grant("b")["idle"]["worth"])
    assert served.ask("c")["model"] == "c"
    assert served.journal() == ["a started", "b started", "b stopped", "c started"]


def test_another_job_takes_an_idle_model_s_memory_and_the_next_request_waits_for_it(host, serve):
    served = serve({"a": "50GiB"})
    served.ask("a")
    job = host.idler()
    host.grant("60GiB", "--wait", "30s", holder=job)
    served.await_states(a="stopped")
    call = served.begin("a")
    served.await_states(a="waiting")
    eventually(lambda: [waiter["label"] for waiter in host.waiters()] == ["a"])
    host.end(job)
    assert call.reply().json()["model"] == "a"


def test_another_job_waits_for_a_model_to_fall_idle_however_short_the_turn(host, serve):
    served = serve({"a": "50GiB"}, turn="50ms")
    held = served.hold("a")
    job = host.waiter("60GiB")
    for _ in range(5):
        served.ask("a", takes=0.1)
    assert is_silent(job)
    served.touch("go")
    assert held.reply().status == 200
    assert granted(job)["bytes"] == 60 * GiB
    assert served.journal() == ["a started", "a holds", "a stopped"]


def test_a_busy_model_takes_requests_for_its_turn(serve):
    served = serve(ONE_AT_A_TIME)
    held, other = served.hold("a"), served.begin("b")
    served.await_states(b="waiting")
    assert served.ask("a")["model"] == "a"
    served.touch("go")
    assert (held.reply().status, other.reply().status) == (200, 200)


def close_a_for_b(served):
    """Returns the requests that are under way: a's held one, b's, and some that a makes wait."""
    held, other = served.hold("a"), served.begin("b")
    eventually(lambda: served.grant("a")["recall"])
    late = []
    eventually(lambda: late.append(served.begin("a")) or served.metric("requests_waiting", "a"))
    return held, other, late


def test_after_its_turn_a_busy_model_takes_no_more_until_the_other_has_had_its_own(serve):
    served = serve(ONE_AT_A_TIME, turn="300ms")
    held, other, late = close_a_for_b(served)
    served.touch("go")
    assert {call.reply().status for call in (held, other, *late)} == {200}
    assert served.journal()[2:] == ["a stopped", "b started", "b stopped", "a started"]


def test_a_busy_model_goes_on_if_its_yielding_would_not_admit_the_other(host, serve):
    host.grant("30GiB")
    served = serve({"a": "20GiB", "b": "60GiB"}, turn="50ms")
    held, _other = served.hold("a"), served.begin("b")
    served.await_states(b="waiting")
    assert len({served.ask("a", takes=0.1)["pid"] for _ in range(10)}) == 1
    served.touch("go")
    assert held.reply().status == 200
    assert served.states() == {"a": "ready", "b": "waiting"}


def test_a_model_that_has_closed_opens_again_once_its_yielding_is_of_no_use(host, serve):
    served = serve({"a": "40GiB", "b": "60GiB"}, turn="300ms")
    _held, _other, late = close_a_for_b(served)
    host.gpu_process("22GiB")
    assert late[-1].reply().status == 200


def test_a_request_in_flight_outlasts_the_grace_without_its_model_being_late(host, served):
    host.start("h100", '[access]\nmax_grace = "300ms"\n')
    held, other, late = close_a_for_b(served.start(ONE_AT_A_TIME, turn="300ms"))
    eventually(lambda: served.grant("a")["recall_count"] > 2)
    assert served.metric("requests_waiting", "a") > 0
    served.touch("go")
    assert {call.reply().status for call in (held, other, *late)} == {200}


def test_a_turn_never_hands_a_busy_model_s_memory_to_a_job_that_is_ahead(host, serve):
    served = serve({"a": "60GiB", "b": "20GiB"}, turn="100ms", wait="2s")
    held, job = served.hold("a"), host.waiter("20GiB")
    served.begin("b").reply().error(503, "wait_elapsed")
    assert served.ask("a")
    assert is_silent(job)
    served.touch("go")
    assert held.reply().status == 200


def test_64_clients_of_three_models_that_cannot_share_are_answered_in_few_swaps(serve):
    served = serve(ONE_AT_A_TIME, turn="500ms")

    def work(client):
        name = "abc"[client % 3]
        return [served.ask(name, takes=0.05)["model"] == name for _ in range(20)]

    with ThreadPoolExecutor(64) as pool:
        assert sum(map(sum, pool.map(work, range(64)))) == 1280
    assert sum(served.metric("cold_starts_total", name) for name in "abc") < 40


def test_a_pinned_model_starts_at_once_and_never_yields(serve):
    served = serve({"a": {"mem": "50GiB", "pinned": True}, "b": "50GiB"}, wait="1s", turn="50ms")
    served.await_states(a="ready")
    reply = served.begin("b").reply()
    assert "1s (wait)" in reply.error(503, "wait_elapsed")
    assert reply.headers["Retry-After"] == "5"
    served.await_states(a="ready", b="stopped")
    assert served.host.waiters() == []
    assert served.journal() == ["a started"]


def test_a_wait_at_the_start_gate_names_the_model_that_is_starting(serve):
    served = serve({name: {"mem": "8GiB", "kind": "vllm"} for name in "ab"}, wait="3s")
    served.touch("a.unready")
    _stuck = served.begin("a")
    served.await_entry("a started")
    message = served.begin("b").reply().error(503, "wait_elapsed")
    assert names(message, "start gate", f"{served.grant('a')['id']} a")


def test_idle_timeout_counts_from_the_end_of_the_last_request(host, serve):
    served = serve({"a": {"mem": "8GiB", "idle_timeout": "500ms"}})
    began = time.monotonic()
    served.ask("a", takes=1)
    served.await_states(a="stopped")
    assert time.monotonic() - began > 1.5
    assert host.grants() == []


def test_a_model_whose_last_waiting_client_leaves_gives_up_its_place(host, serve):
    host.grant("60GiB")
    served = serve({"a": "50GiB"})
    call = served.begin("a")
    eventually(host.waiters)
    call.connection.close()
    eventually(lambda: not host.waiters())
    served.await_states(a="stopped")


def test_a_model_that_can_never_fit_is_refused_with_the_arithmetic(serve):
    reply = serve({"a": "100GiB"}).begin("a").reply()
    message = reply.error(503, "no_memory")
    assert "Retry-After" not in reply.headers
    assert "100.0 GiB" in message
    assert "76.1 GiB" in message


def test_a_model_s_keys_reach_the_daemon(host, served):
    host.start("8xh100")
    keys = {"mem": "8GiB..12GiB", "gpus": 2, "device": ["3", "5"], "priority": -4, "processes": 2}
    served.start({"a": keys}).ask("a")
    grant = served.grant("a")
    assert sorted(device["device_ordinal"] for device in grant["devices"]) == [3, 5]
    assert (grant["bytes"], grant["priority"], grant["processes"]) == (12 * GiB, -4, 2)


def test_enforce_is_for_the_file_and_for_each_model(serve):
    served = serve({"a": "8GiB", "b": {"mem": "8GiB", "enforce": False}}, enforce=True)
    assert "libgpuadmit-limit" in served.ask("a")["preload"]
    assert "libgpuadmit-limit" not in (served.ask("b")["preload"] or "")


def test_an_engine_is_sized_named_and_kept_to_loopback(serve):
    served = serve({"org/a": {"mem": "40GiB", "kind": "vllm", "aliases": ["gpt"]}})
    words = " ".join(served.ask("gpt")["argv"])
    assert "--host 127.0.0.1 --served-model-name org/a gpt" in words
    assert "--gpu-memory-utilization" in words
    assert served.grant("org/a")["gate"] in ("STARTING", "READY")
    eventually(lambda: served.grant("org/a")["gate"] == "READY")


def test_models_share_mig_instances_and_give_way_on_them(host, served):
    host.start(machine(gpu(instances=["3g.40gb", "1g.10gb"])))
    served.start({"a": "30GiB", "b": "30GiB", "small": "8GiB"})
    for name in ("a", "small", "b"):
        assert served.ask(name)["model"] == name
    assert served.journal() == ["a started", "small started", "a stopped", "b started"]
    for name, slot, size in (("b", 0, 30 * GiB), ("small", 1, 8 * GiB)):
        assert served.grant(name)["devices"][0]["uuid"] == instance_uuid(0, slot)
        host.await_device(1 + slot, used_bytes=size, foreign_bytes=0)
