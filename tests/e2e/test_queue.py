"""The queue and the start gate."""

from harness import H100_GRANTABLE, GiB, eventually
from harness.commands import granted


def test_small_jobs_use_the_gaps_and_do_not_starve_a_large_one(h100):
    holder = h100.idler()
    h100.grant("30GiB", holder=holder)
    large = h100.waiter("70GiB")
    h100.grant("2GiB")
    assert h100.refusal("10GiB")["reason"] == "QUEUED_AHEAD"
    holder.die()
    assert granted(large)["bytes"] == 70 * GiB


def test_priority_goes_before_arrival(h100):
    held = h100.grant("70GiB")
    waiters = {
        label: h100.waiter("60GiB", "--label", label, "--priority", priority)
        for label, priority in (("first", 0), ("second", 0), ("urgent", 5))
    }
    order = ["urgent", "first", "second"]
    assert [waiter["label"] for waiter in h100.waiters()] == order
    for label in order:
        h100.cli("release", held["id"])
        held = granted(waiters[label])


def test_a_wait_elapses(h100):
    h100.grant("70GiB")
    refusal = h100.refusal("10GiB", "--wait", "100ms")
    assert refusal["reason"] == "WAIT_ELAPSED"
    assert refusal["devices"][0]["granted_bytes"] == 70 * GiB
    assert h100.waiters() == []


def test_a_waiter_is_served_when_a_stranger_leaves(h100):
    stranger = h100.gpu_process("70GiB")
    h100.await_device(foreign_bytes=70 * GiB)
    waiter = h100.waiter("20GiB")
    stranger.die()
    assert granted(waiter)["bytes"] == 20 * GiB


def test_a_waiter_that_is_interrupted_leaves_the_queue(h100):
    held = h100.grant("70GiB")
    interrupted, killed = h100.waiter("20GiB"), h100.waiter("20GiB")
    interrupted.terminate()
    killed.die()
    eventually(lambda: h100.waiters() == [])
    h100.cli("release", held["id"])
    assert h100.device()["available_bytes"] == H100_GRANTABLE


def test_a_withdrawal_that_races_its_grant_leaves_nothing(h100):
    api = h100.api
    for attempt in range(100):
        held = api.Acquire(bytes=70 * GiB, wait_ms=30_000).grant
        waiter = api.future("Acquire", bytes=70 * GiB, wait_ms=30_000, request_id=str(attempt))
        eventually(lambda: api.GetStatus().waiter_count == 1)
        release = api.future("Release", grant_id=held.id)
        waiter.cancel()
        api.Release(request_id=str(attempt))
        assert release.result().released
        status = api.GetStatus()
        assert (status.grant_count, status.waiter_count) == (0, 0)


def test_waiters_for_several_gpus_do_not_deadlock(host):
    host.start("8xh100")
    held = host.grant("70GiB", "--gpus", 8)
    waiters = [host.waiter("70GiB", "--gpus", 5) for _ in range(3)]
    for waiter in waiters:
        host.cli("release", held["id"])
        held = granted(waiter)
        assert len(held["devices"]) == 5


def test_waiters_keep_their_order_through_a_restart(h100):
    held = h100.grant("70GiB")
    waiters = [h100.waiter("60GiB", "--label", index) for index in range(4)]
    h100.restart()
    eventually(lambda: len(h100.waiters()) == 4)
    for index, waiter in enumerate(waiters):
        h100.cli("release", held["id"])
        held = granted(waiter)
        assert held["label"] == str(index)


def test_one_gated_grant_starts_at_a_time_through_a_restart(h100):
    first, second, _ = (h100.api.Acquire(bytes=GiB, gate=True).grant for _ in range(3))
    h100.grant("1GiB")
    h100.restart()
    assert h100.gates() == ["STARTING", "WAITING", "WAITING", "NONE"]
    h100.cli("ready", first.id)
    assert h100.gates() == ["READY", "STARTING", "WAITING", "NONE"]
    h100.cli("release", second.id)
    assert h100.gates() == ["READY", "STARTING", "NONE"]


def test_a_grant_that_times_out_at_the_gate_keeps_its_bytes(h100):
    h100.grant("10GiB", "--gate", "--gate-timeout", "200ms")
    assert h100.grant("10GiB", "--gate")["gate"] == "STARTING"
    assert h100.grants()[0]["gate"] == "TIMED_OUT"
    assert [event["subject"]["grant_id"] for event in h100.events("GATE_TIMED_OUT")] == ["1-1"]
    assert h100.device()["granted_bytes"] == 20 * GiB


def test_available_is_what_a_newcomer_may_take_past_the_queue(h100):
    h100.grant("30GiB")
    h100.waiter("70GiB")
    device = h100.device()
    assert device["available_bytes"] == H100_GRANTABLE - 71 * GiB
    assert device["blocked_bytes"] == 40 * GiB
    assert h100.refusal(device["available_bytes"] + 1)["reason"] == "QUEUED_AHEAD"
    h100.grant(device["available_bytes"])
    late = h100.waiter("10GiB")
    assert "not next" in late.line(late.stderr)
