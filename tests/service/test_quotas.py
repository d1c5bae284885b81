"""Whom a grant counts against, and what a small quota leaves for the others."""

import re

from harness import GiB, eventually
from harness.users import ALICE, BOB, as_user, call_as


def test_a_small_quota_locks_nobody_out(shared):
    host = shared.start("h100", f'[access]\nquotas = {{ {ALICE} = "1GiB" }}')
    holder = host.idler(**as_user(ALICE))
    for words in (["--processes", 77], ["--streams", 128]):
        refusal = host.refusal("1MiB", *words, holder=holder, status=4, **as_user(ALICE))
        assert refusal["reason"] == "QUOTA"
    call_as(host, ALICE, *[("Acquire", {"bytes": 1, "pid": holder.pid})] * 64)
    assert host.device()["free_attempts"] == 32
    assert host.grant("70GiB", "--streams", 64)["bytes"] == 70 * GiB


def test_a_user_cannot_keep_the_gate_past_the_limit(shared):
    host = shared.start("h100", '[access]\nmax_gate_timeout = "200ms"')
    holder = host.idler(**as_user(ALICE))
    host.grant("1MiB", "--gate-timeout", "87600h", holder=holder, **as_user(ALICE))
    assert host.grant("1GiB", "--gate")["gate"] == "STARTING"


def test_an_adopted_process_gets_its_own_gpu_and_counts_for_its_own_user(shared):
    host = shared.start("8xh100", f'[access]\nquotas = {{ 0 = "1GiB", {BOB} = "25GiB" }}')
    process = host.gpu_process("10GiB", 1, **as_user(BOB))
    grant = host.grant("20GiB", "--request-id", "a", holder=process)
    assert (grant["uid"], grant["devices"][0]["device_ordinal"]) == (BOB, 1)
    assert host.refusal("10GiB", holder=process)["reason"] == "QUOTA"

    # The request id stays the admin's.
    assert host.restart().grant("20GiB", "--request-id", "a", holder=process)["id"] == grant["id"]
    assert host.api.Release(request_id="a").released


def test_the_status_names_the_quota_for_which_a_job_waits(host):
    host.start("h100", '[access]\ndefault_quota = "30GiB"')
    host.grant("20GiB")
    host.waiter("15GiB")
    eventually(lambda: host.waiters()[0]["state"] == "NOT_HOLDING")
    assert re.search(r"not holding.*\n.*quota.* 30.0 GiB.* 20.0 GiB", host.cli("status").stdout)
