"""What both libraries do with a daemon that stays."""

import signal

import pytest

from harness import H100_GRANTABLE, H100_UUID, H100_VISIBLE, GiB, eventually
from harness.commands import is_silent, names
from harness.workers import WORKERS, ending_in, grant_id, kind_of, refusal_in


def test_a_grant_is_bound_to_its_process_and_ends_with_its_scope(h100, worker):
    assert worker.ask("status") == f"ok {H100_GRANTABLE}"
    assert worker.ask("acquire 20GiB") == f"ok 1-1 {20 * GiB} {H100_UUID}/0/0/{H100_VISIBLE}"
    assert [(grant["pid"], grant["processes"]) for grant in h100.grants()] == [(worker.pid, 0)]
    assert worker.ask("drop") == "ok"
    assert h100.grants() == []


def test_every_option_reaches_the_daemon(host, start_worker):
    holder = host.start("workstation").idler()
    options = "max_bytes=2GiB gpu_count=2 min_capability=8.0 label=llama priority=-3 request_id=r"
    options += f" pid={holder.pid} processes=2 streams=3 ttl=1h gate=1 gate_timeout=1h"
    worker = start_worker()
    grant_id(worker.ask(f"acquire 1GiB {options}"))
    (grant,) = host.grants()
    expected = {"bytes": 2 * GiB, "label": "llama", "priority": -3, "request_id": "r"}
    expected |= {"pid": holder.pid, "processes": 2, "streams": 3, "ttl_ms": 3_600_000}
    assert {key: grant[key] for key in expected} == expected
    assert [device["device_ordinal"] for device in grant["devices"]] == [0, 1]
    assert grant["gate"] == "STARTING"
    assert "/2/0/" in worker.ask("acquire 1GiB pack=1")
    assert "/1/" in worker.ask("acquire 1GiB devices=0000:41:00.0")


def test_a_request_stays_within_the_visible_devices(host, start_worker):
    host.start("workstation")
    assert "GPU-409021e8" in start_worker(CUDA_VISIBLE_DEVICES="2,1").ask("acquire 1GiB")
    on_t4 = start_worker(CUDA_VISIBLE_DEVICES="GPU-74b2,junk,0")
    assert refusal_in(on_t4.ask("acquire 20GiB")) == ("NEVER_FITS", False)
    assert "GPU-a10051e0" in on_t4.ask("acquire 20GiB devices=0")
    assert "GPU-a10051e0" in on_t4.ask("acquire 20GiB lease_only=1 ttl=1m")
    answer = start_worker(CUDA_VISIBLE_DEVICES="").ask("acquire 1GiB")
    assert answer.startswith('InvalidArgument CUDA_VISIBLE_DEVICES=""')


def test_a_refusal_carries_the_arithmetic(h100, worker):
    h100.grant("60GiB", "--label", "llama-70b")
    available = H100_GRANTABLE - 61 * GiB
    answer = worker.ask("acquire 40GiB")
    assert refusal_in(answer) == ("INSUFFICIENT_MEMORY", True)
    assert names(answer, "60.0 GiB", "llama-70b", "15.1 GiB")
    assert answer.endswith(f" available={available}")
    assert refusal_in(worker.ask("acquire 40GiB wait=20ms")) == ("WAIT_ELAPSED", True)
    assert refusal_in(worker.ask("acquire 100GiB wait=1h")) == ("NEVER_FITS", False)
    assert worker.ask("acquire 1GiB devices=7").startswith('InvalidArgument devices: "7"')


def test_a_waiter_is_granted_when_the_memory_is_free(h100, worker):
    first = h100.grant("60GiB")
    worker.tell("acquire 40GiB wait=1h")
    eventually(h100.waiters)
    h100.cli("release", first["id"])
    assert h100.grant_ids() == [grant_id(worker.line())]


def test_a_cancelled_waiter_leaves_nothing_behind(h100, worker):
    first = h100.grant("60GiB")
    worker.tell("acquire 40GiB wait=1h")
    eventually(h100.waiters)
    worker.send_signal(signal.SIGINT)
    assert worker.line().startswith("Cancelled")
    assert h100.waiters() == []
    h100.cli("release", first["id"])
    assert h100.grants() == []


def test_cancelling_at_any_moment_leaves_no_grant(h100, worker):
    rounds = 4000 if worker.args[0].endswith("client-worker") else 300
    assert int(worker.ask(f"race {rounds}").split()[1]) > 0
    assert h100.json("grants") == {"grants": [], "waiters": []}


def test_the_second_at_the_gate_starts_when_the_first_is_ready(h100, worker, start_worker):
    grant_id(worker.ask("acquire 10GiB gate=1"))
    second = start_worker()
    second.tell("acquire 10GiB gate=1 lease_only=1 ttl=1h")
    eventually(lambda: h100.gates() == ["STARTING", "WAITING"])
    assert is_silent(second, for_seconds=0.2)
    assert worker.ask("ready") == "ok"
    grant_id(second.line())
    assert h100.gates() == ["READY", "STARTING"]


def test_cancelling_at_the_gate_gives_the_grant_back(h100, worker):
    first = h100.grant("10GiB", "--gate")
    worker.tell("acquire 10GiB gate=1")
    eventually(lambda: len(h100.grants()) == 2)
    worker.send_signal(signal.SIGINT)
    assert worker.line().startswith("Cancelled")
    assert h100.grant_ids() == [first["id"]]


def test_a_grant_that_ends_at_the_gate_is_a_refusal(h100, worker):
    h100.grant("10GiB", "--gate")
    worker.tell("acquire 10GiB gate=1")
    waiting = eventually(lambda: h100.grant_ids()[1:])
    h100.cli("release", *waiting)
    answer = worker.line()
    assert names(answer, waiting[0], "start gate")
    assert refusal_in(answer)[0] == "GRANT_ENDED"


def test_a_lease_is_renewed_while_the_worker_does_nothing(h100, worker):
    ours = grant_id(worker.ask("acquire 10GiB lease_only=1 ttl=1500ms"))
    h100.api.Acquire(bytes=GiB, lease_only=True, ttl_ms=3100)
    eventually(lambda: len(h100.grants()) < 2)
    assert h100.grant_ids() == [ours]


def test_a_repeated_request_renews_a_lease_that_is_nearly_over(h100, worker):
    assert worker.ask("status").startswith("ok")
    h100.api.Acquire(bytes=GiB, lease_only=True, ttl_ms=6000, request_id="r", devices=["0"])

    def left_ms():
        return h100.api.ListGrants().grants[0].expires_in_ms

    eventually(lambda: left_ms() < 1900)
    grant_id(worker.ask("acquire 1GiB lease_only=1 ttl=6s request_id=r devices=0"))
    eventually(lambda: left_ms() > 2000)


def test_a_fault_is_reported_to_every_callback(h100, worker):
    grant_id(worker.ask("acquire 10GiB"))
    assert worker.ask("watch") == worker.ask("watch releasing") == "ok"
    h100.sim("xid", 0, 119)
    told = worker.line(worker.stderr)
    assert ending_in(told) == "DEVICE_FAULTED"
    assert "Xid 119" in told
    assert worker.line(worker.stderr) == f"{told}; ok"
    assert worker.ask("reserve 1B") == "none"
    assert worker.ask("watch") == "ok"
    assert worker.line(worker.stderr) == told


def test_releasing_is_not_a_revocation_and_twice_is_harmless(h100, worker):
    grant_id(worker.ask("acquire 10GiB ttl=100ms"))
    assert worker.ask("watch") == worker.ask("release") == worker.ask("release") == "ok"
    assert h100.grants() == []
    assert worker.ask("watch") == "ok"
    assert worker.ask("reserve 1B") == "none"
    assert refusal_in(worker.ask("resize 1GiB"))[0] == "GRANT_ENDED"


@pytest.mark.parametrize("call", ["ready", "resize 5GiB"])
def test_nothing_is_reserved_once_a_call_has_found_the_grant_ended(h100, worker, call):
    h100.cli("release", grant_id(worker.ask("acquire 10GiB")))
    assert refusal_in(worker.ask(call))[0] == "GRANT_ENDED"
    assert worker.ask("watch") == "ok"
    assert ending_in(worker.line(worker.stderr)) == "RELEASED"
    assert worker.ask("reserve 1B") == "none"


def test_an_engine_sleeps_and_wakes(h100, worker):
    grant_id(worker.ask("acquire 60GiB"))
    assert worker.ask("resize 1GiB") == "ok"
    other = h100.grant("60GiB")
    assert refusal_in(worker.ask("resize 60GiB")) == ("INSUFFICIENT_MEMORY", True)
    assert worker.ask("bytes") == f"ok {GiB}"
    assert worker.ask(f"reserve {GiB + 1}") == "none"
    h100.cli("release", other["id"])
    assert worker.ask("resize 60GiB") == worker.ask("reserve 60GiB") == "ok"
    assert [grant["bytes"] for grant in h100.grants()] == [60 * GiB]


def test_reservations_add_up_to_the_grant_with_no_daemon(h100, worker):
    grant_id(worker.ask("acquire 10GiB"))
    h100.crash()
    asked = [worker.ask(f"reserve {size}") for size in ("6GiB", "5GiB", "4GiB", "1B", "16000PiB")]
    assert asked == ["ok", "none", "ok", "none", "none"]
    assert worker.ask("unreserve") == worker.ask("reserve 10GiB") == "ok"
    h100.start()
    assert worker.ask("drop") == worker.ask("unreserve") == "ok"


def test_a_grant_does_not_shrink_below_its_reservations(h100, worker):
    grant_id(worker.ask("acquire 10GiB"))
    assert worker.ask("reserve 6GiB") == "ok"
    assert kind_of(worker.ask("resize 5GiB")) == "FailedPrecondition"
    assert worker.ask("resize 0B").startswith(("FailedPrecondition", "InvalidArgument"))
    assert worker.ask("resize 7GiB") == worker.ask("reserve 1GiB") == "ok"
    assert worker.ask("reserve 1B") == "none"
    assert h100.grants()[0]["bytes"] == 7 * GiB


def test_threads_never_reserve_more_than_the_grant_and_lose_nothing(worker):
    grant_id(worker.ask("acquire 9GiB"))
    assert worker.ask("hammer") in ("ok 2", "ok 3")
    assert worker.ask("reserve 9GiB") == "ok"
    assert worker.ask("reserve 1B") == "none"


def in_a_child(worker, line):
    answer = worker.ask(f"fork {line}")
    assert worker.line() == "exited 0"
    return answer


def test_a_forked_child_leaves_its_parents_grant_alone(h100, worker):
    ours = grant_id(worker.ask("acquire 10GiB ttl=30ms"))
    assert worker.ask("watch") == "ok"
    for line in ("release", "drop", "reserve 1GiB"):
        assert in_a_child(worker, line) == "ok"
    for line in ("resize 1GiB", "ready", "acquire 1GiB", "status"):
        answer = in_a_child(worker, line)
        assert (kind_of(answer), "fork" in answer) == ("FailedPrecondition", True)
    assert [(grant["id"], grant["bytes"]) for grant in h100.grants()] == [(ours, 10 * GiB)]
    assert worker.ask("resize 5GiB") == "ok"
    h100.cli("release", ours)
    assert ending_in(worker.line(worker.stderr)) == "RELEASED"


def test_a_forked_child_is_told_of_no_revocation_that_did_not_happen(worker):
    grant_id(worker.ask("acquire 10GiB"))
    in_a_child(worker, "watch")


def test_a_forked_child_leaves_its_parents_connection_open(h100, start_worker):
    worker = start_worker(patience="0")
    assert worker.ask("status") == in_a_child(worker, "unreserve") + f" {H100_GRANTABLE}"
    # With the socket's name gone, only the old connection can answer.
    h100.socket.rename(h100.folder / "hidden")
    assert worker.ask("status") == f"ok {H100_GRANTABLE}"


def test_children_of_a_parent_that_made_no_call_take_their_own_grants(worker):
    assert [in_a_child(worker, "acquire 50GiB").split()[1] for _ in range(2)] == ["1-1", "1-2"]


def test_a_moved_grant_is_released_once_and_an_overwritten_one_at_once(h100):
    worker = h100.spawn(*WORKERS["cpp"], "30s")
    first = grant_id(worker.ask("acquire 10GiB"))
    assert worker.ask("reserve 4GiB") == worker.ask("move") == worker.ask("reserve 6GiB") == "ok"
    assert h100.grant_ids() == [first]
    second = grant_id(worker.ask("acquire 10GiB"))
    assert h100.grant_ids() == [second]
    assert worker.finish().returncode == 0
