"""Time limits, `recall`, `cancel`, and holders that do not use their GPU."""

import queue

import pytest

import gpuadmit
from harness import GiB, eventually, gpu, machine
from harness.commands import granted, listener, names, refused, run
from harness.users import ALICE, BOB, as_user


def only(host):
    (grant,) = host.grants()
    return grant


def notebook(host, patience="500ms"):
    process = run(
        host, "--yield-when-idle", patience, "--", "gpuadmit-sim", "use", 0, "50GiB", mem="60GiB"
    )
    assert process.line().startswith("ok")
    return process


def test_run_stops_its_command_at_the_time_limit(host):
    done = run(
        host.start("h100", interval="1h"), "--max-time", "1s", "--", "sleep", "infinity"
    ).finish()
    assert done.returncode == 75
    assert names(done.stderr, "time limit", "1s")
    assert host.grants() == []


def test_the_configs_limit_is_the_default_and_the_most(shared):
    shared.start("h100", '[access]\nmax_time = "2h"')
    alice = as_user(ALICE)
    assert shared.grant("1GiB", holder=shared.idler(**alice), **alice)["max_time_ms"] == 7_200_000
    assert "ends:1h59m" in shared.cli("grants").stdout
    message = refused(shared, "--max-time", "3h", "--", "true", **alice)
    assert names(message, "--max-time: 3h", "2h")


def test_a_time_limit_and_its_recall_outlast_restarts(h100):
    h100.grant("1GiB", "--max-time", "2s")
    h100.restart()
    recall = eventually(lambda: only(h100)["recall"])
    assert (recall["cause"], recall["preempts"], recall["keep_bytes"]) == ("TIME_LIMIT", True, 0)
    after = only(h100.restart())
    assert (after["recall"]["cause"], after["recall_count"]) == ("TIME_LIMIT", 1)


def test_a_job_that_is_requeued_at_its_time_limit_lets_the_waiter_go_first(h100):
    job = run(h100, "--max-time", "3s", "--requeue", "--", "sleep", "infinity", mem="60GiB")
    eventually(h100.grants)
    waiter = h100.waiter("60GiB", "--max-time", "1h")
    h100.cli("release", granted(waiter)["id"])
    eventually(lambda: "restart 1" in job.line(job.stderr))


def test_the_python_library_hears_why_it_is_recalled(h100):
    heard = queue.Queue()
    with gpuadmit.Client(h100.socket).acquire("1GiB", max_time="100ms") as grant:
        grant.on_recalled(heard.put)
        assert heard.get(timeout=30).cause == "TIME_LIMIT"


def test_recall_stops_a_job_that_is_not_preemptible_and_cannot_be_declined(h100):
    job = run(h100, "--grace", "5s", "--", *listener(h100))
    job.line()
    grant = h100.json("recall", only(h100)["id"])["grant"]
    assert (grant["recall"]["cause"], grant["recall"]["waiter"]["user"]) == ("ASKED", grant["user"])
    assert job.line() == "SIGTERM"
    assert h100.json("busy", grant["id"])["grant"]["recall"]
    assert "recalled" in h100.cli("resize", grant["id"], "2GiB", status=4).stderr
    assert job.finish().returncode == 75
    assert "has ended" in h100.cli("recall", grant["id"]).stdout


def test_cancel_takes_a_waiter_from_the_queue_and_tells_it_who_did(h100):
    held = h100.grant("70GiB")
    job = run(h100, "--", "true", mem="70GiB")
    (waiter,) = eventually(h100.waiters)
    for command in ("grants", "status"):
        assert waiter["id"] in h100.cli(command).stdout
    assert h100.json("cancel", waiter["id"]) == {"cancelled": True}
    done = job.finish()
    assert done.returncode == 125
    assert names(done.stderr, waiter["id"], "cancelled", held["user"])
    assert waiter["id"] in h100.cli("cancel", waiter["id"], status=1).stderr
    assert "`gpuadmit recall`" in h100.cli("cancel", held["id"], status=2).stderr
    assert "`gpuadmit cancel`" in h100.cli("recall", waiter["id"], status=2).stderr
    assert h100.grant_ids() == [held["id"]]


def test_cancel_takes_many_and_goes_on_past_one_that_has_gone(h100):
    h100.grant("70GiB")
    for _ in range(3):
        h100.waiter("70GiB")
    first, second, third = (waiter["id"] for waiter in h100.waiters())
    assert h100.cli("cancel", first, "w9-9", third, status=1).stdout.count("cancelled") == 2
    assert [waiter["id"] for waiter in h100.waiters()] == [second]


def test_a_cancelled_growth_keeps_its_grant(h100):
    h100.grant("60GiB")
    grant = h100.grant("1GiB")
    growth = h100.spawn("gpuadmit", "resize", grant["id"], "40GiB", "--wait", "forever")
    h100.cli("cancel", eventually(h100.waiters)[0]["id"])
    assert growth.finish().returncode == 3
    assert grant["id"] in h100.grant_ids()


def test_only_the_owner_or_an_admin_can_cancel_or_recall(shared):
    shared.start("h100")
    alice = as_user(ALICE)
    grant = shared.grant("70GiB", holder=shared.idler(**alice), **alice)
    run(shared, "--", "true", mem="70GiB", **alice)
    (waiter,) = eventually(shared.waiters)
    for words in (("recall", grant["id"]), ("cancel", waiter["id"])):
        assert names(shared.cli(*words, status=1, **as_user(BOB)).stderr, "owner", "an admin")
    assert (only(shared)["recall"], len(shared.waiters())) == (None, 1)
    shared.cli("recall", grant["id"], **alice)
    shared.cli("cancel", waiter["id"], **alice)
    assert (only(shared)["recall"]["cause"], shared.waiters()) == ("ASKED", [])


def test_status_and_grants_show_how_long_a_holder_has_been_idle(h100):
    resting, working = h100.gpu_process("1GiB"), h100.gpu_process("1GiB")
    working.ask("busy")
    for process in (resting, working):
        h100.grant("2GiB", holder=process)
    eventually(lambda: h100.grants()[0]["idle_for_ms"] > 3000)
    assert h100.grants()[1]["idle_for_ms"] < 1000
    assert h100.cli("status").stdout.count("idle:") == 1
    assert " IDLE " in h100.cli("grants").stdout
    resting.ask("busy")
    assert h100.grants()[0]["idle_for_ms"] < 1000


def test_an_idle_notebook_is_offered_while_it_rests_and_stopped_for_a_waiter(h100):
    process = notebook(h100)
    eventually(lambda: only(h100)["idle"])
    assert only(h100.restart())["idle"]
    process.ask("busy")
    eventually(lambda: not only(h100)["idle"])
    assert h100.refusal("60GiB", "--wait", "2s")["reason"] == "WAIT_ELAPSED"
    process.ask("idle")
    assert h100.grant("60GiB", "--wait", "30s")["bytes"] == 60 * GiB
    assert process.finish().returncode == 75


@pytest.mark.parametrize(
    ("function", "answer"),
    [
        ("ProcessUtilization", "error"),
        ("ProcessUtilization", "nothing"),
        ("ComputeRunningProcesses", "no-permission"),
    ],
)
def test_a_holder_at_work_is_never_idle_for_a_driver_that_hides_its_work(h100, function, answer):
    process = notebook(h100, "2s")
    process.ask("busy")
    h100.sim("answer", 0, f"nvmlDeviceGet{function}", answer)
    eventually(lambda: only(h100)["idle_for_ms"] is None)
    assert h100.refusal("60GiB", "--wait", "4s")["reason"] == "WAIT_ELAPSED"
    assert h100.events("RECALLED") == []


def test_a_holder_is_not_idle_while_the_samples_of_one_of_its_gpus_fail(host):
    process = host.start(machine(gpu(), gpu())).gpu_process("1GiB", gpu=1)
    process.ask("busy")
    host.grant("2GiB", "--gpus", 2, "--yield-when-idle", "1s", holder=process)
    host.sim("answer", 1, "nvmlDeviceGetMemoryInfo", "error")
    states = []
    eventually(lambda: states.append(only(host)) or states[-1]["idle_for_ms"] is None)
    assert [state for state in states if state["idle"]] == []


def test_under_mig_run_says_that_it_cannot_tell(host):
    host.start(machine(gpu(mig=True, instances=["3g.40gb"])))
    process = run(host, "--yield-when-idle", "1ms", "--", "sleep", "infinity")
    assert names(process.line(process.stderr), "MIG", "--yield-when-idle")
    assert (only(host)["idle_for_ms"], only(host)["idle"]) == (None, None)


def test_a_lease_alone_has_no_idle_time(h100):
    assert h100.json("acquire", "--mem", "1GiB", "--ttl", "1h")["grant"]["idle_for_ms"] is None
