"""How long a waiter holds others back, and whom it does not."""

import json
import time

from harness import Api, GiB, eventually
from harness.commands import granted, names, run

LEASE = {"lease_only": True, "ttl_ms": 3_600_000}


def states(host):
    return [waiter["state"] for waiter in host.waiters()]


def test_a_refusal_names_the_waiter_ahead_and_what_blocks_it(host):
    host.start("8xh100")
    server = host.grant("8GiB", "--label", "server")
    host.waiter("74GiB", "--gpus", 8, "--label", "wide")
    refusal = host.refusal("10GiB")
    ahead = refusal["waiter_ahead"]
    assert (refusal["reason"], ahead["waiter"]["name"]) == ("QUEUED_AHEAD", "wide")
    assert [use["grant_id"] for use in ahead["blocking_grants"]] == [server["id"]]
    assert 25 * 60_000 < ahead["steps_aside_in_ms"] <= 30 * 60_000
    assert names(refusal["message"], "wide", "server", "steps aside")
    assert states(host) == ["HOLDING"]


def test_a_waiter_behind_a_server_steps_aside_and_is_served_in_the_end(host):
    host.start("8xh100", '[queue]\nhold = "1s"')
    server = host.grant("8GiB")
    wide = host.waiter("74GiB", "--gpus", 8)
    later = host.grant("10GiB", "--wait", "30s")
    assert states(host) == ["STEPPED_ASIDE"]
    assert "stepped aside" in host.cli("status").stdout

    host.configure(config='[queue]\nhold = "1h"').restart()
    assert states(host) == ["STEPPED_ASIDE"]
    host.cli("release", server["id"])
    assert host.refusal("10GiB")["waiter_ahead"]["steps_aside_in_ms"] > 110 * 60_000
    host.cli("release", later["id"])
    assert len(granted(wide)["devices"]) == 8


def test_with_a_hold_of_forever_no_waiter_steps_aside(host):
    host.start("h100", '[queue]\nhold = "forever"')
    host.grant("8GiB")
    host.waiter("74GiB")
    assert host.refusal("10GiB")["waiter_ahead"]["steps_aside_in_ms"] is None


def test_a_holder_that_a_waiter_waits_for_may_have_more(h100):
    holder = h100.idler()
    h100.grant("10GiB", holder=holder)
    h100.waiter("70GiB")
    assert h100.refusal("10GiB")["reason"] == "QUEUED_AHEAD"
    assert h100.grant("10GiB", holder=holder)["bytes"] == 10 * GiB


def test_a_wait_for_its_own_holder_holds_nobody_back_and_says_so(h100):
    holder = h100.idler()
    h100.grant("40GiB", holder=holder)
    again = h100.waiter("40GiB", holder=holder)
    assert states(h100) == ["WAITING_FOR_ITSELF"]
    assert "own" in again.line(again.stderr)
    assert h100.grant("35GiB")["bytes"] == 35 * GiB


def test_a_run_inside_a_run_that_blocks_it_is_refused_unless_it_chose_to_wait(h100):
    inner = ["gpuadmit", "run", "--json", "--mem", "40GiB"]
    done = run(h100, "--", *inner, "--", "true", mem="40GiB").finish()
    assert done.returncode == 125
    assert json.loads(done.stdout)["refusal"]["reason"] == "WOULD_DEADLOCK"

    run(h100, "--", *inner, "--wait", "1h", "--", "true", mem="40GiB")
    eventually(lambda: states(h100) == ["WAITING_FOR_ITSELF"])


def test_status_and_doctor_show_holders_that_wait_for_each_other(h100):
    holders = [h100.idler(), h100.idler()]
    ids = {h100.grant("30GiB", holder=holder)["id"] for holder in holders}
    h100.waiter("30GiB", holder=holders[0])
    assert h100.json("status")["waiting_for_each_other"] == []
    h100.waiter("30GiB", holder=holders[1])
    assert {use["grant_id"] for use in h100.json("status")["waiting_for_each_other"]} == ids
    for command in ("status", "doctor"):
        assert names(h100.cli(command).stdout, "each other", *ids)


def test_a_thousand_waiters_that_leave_at_once_stall_nothing(host):
    host.start("8xh100", interval="1s")
    held = [host.api.Acquire(bytes=40 * GiB, **LEASE).grant for _ in range(8)]
    crowd, calls = Api(host.socket), []

    def all_wait():
        return host.api.GetStatus().waiter_count == len(calls)

    ahead = [(40, ["0"])] * 500 + [(74, [str(gpu)]) for gpu in range(8)]
    for phase in (ahead, [(8, [])] * 492):
        calls += [
            crowd.future("Acquire", bytes=size * GiB, devices=devices, wait_ms=600_000, **LEASE)
            for size, devices in phase
        ]
        eventually(all_wait)
    assert host.api.Resize(grant_id=held[0].id, bytes=39 * GiB).grant.bytes == 39 * GiB

    began = time.monotonic()
    crowd.close()
    eventually(lambda: host.api.GetStatus().waiter_count == 0)
    assert time.monotonic() - began < 10
    assert host.events("HEALTH") == []
