"""What the clients say of the queue's states, which a stand-in for the daemon reports."""

import pickle
import sys
import threading

import pytest

import gpuadmit
from harness import GiB, eventually
from harness.commands import names
from harness.stand_in_daemon import StandInDaemon
from harness.workers import refusal_in

ALICE = {"user": "alice", "pid": 4121}
SERVER = {"kind": "GRANTED", "bytes": 8 * GiB, "name": "server", "grant_id": "1-1", **ALICE}
TRAINER = SERVER | {"name": "trainer" * 30, "grant_id": "1-2"}
STATES = [
    ({"state": "HOLDING", "steps_aside_in_ms": 120_500}, "holding 2m more"),
    ({"state": "HOLDING"}, "holding"),
    ({"state": "STEPPED_ASIDE"}, "stepped aside"),
    ({"state": "WAITING_FOR_ITSELF"}, "waiting for itself"),
    ({"state": "NOT_HOLDING", "grant_id": "1-1"}, "not holding"),
]


def shown(host, command):
    lines = host.cli(command, status=None).stdout.splitlines()
    assert max(map(len, lines)) <= 80
    return lines


@pytest.mark.parametrize("command", ["status", "grants"])
def test_each_waiter_is_shown_with_its_state(host, command):
    common = {"bytes": 40 * GiB, "gpu_count": 1, "label": "é" * 100, **ALICE}
    waiters = [common | fields | {"position": at} for at, (fields, _) in enumerate(STATES, 1)]
    with StandInDaemon(host, ListGrants={"waiters": waiters}):
        lines = [line for line in shown(host, command) if "40.0 GiB" in line]
    for line, (_, state) in zip(lines, STATES, strict=True):
        assert f" {state}  " in line
    assert ["1-1 to 40.0 GiB" in line for line in lines] == [False] * 4 + [True]


@pytest.mark.parametrize("command", ["status", "doctor"])
def test_holders_that_wait_for_each_other_are_named(host, command):
    status = {"config_file": str(host.config), "detached": True}
    with StandInDaemon(host, GetStatus=status):
        assert "each other" not in " ".join(shown(host, command))
        status["waiting_for_each_other"] = [SERVER, TRAINER]
        text = " ".join(" ".join(shown(host, command)).split())
    named = text.partition("wait for each other")[2]
    assert "grant 1-1 of server (alice, pid 4121)" in named
    assert "grant 1-2 of trainer" in named


def test_a_holders_use_and_peak_are_shown_once(host):
    first = {"id": "1-1", "devices": [{"used_bytes": 3 * GiB, "peak_bytes": 5 * GiB}]}
    second = {"id": "1-2", "devices": [{"use_shown_in": "1-1"}]}
    grants = [grant | {"bytes": 4 * GiB, "gate": "NONE", **ALICE} for grant in (first, second)]
    with StandInDaemon(host, ListGrants={"grants": grants}):
        _, *rows = (line.split() for line in shown(host, "grants"))
    assert [rows[0][3:5], rows[1][3:6]] == [["3.0G", "5.0G"], ["in", "1-1", "-"]]


def test_a_deadlock_is_a_reason_in_both_libraries(host, start_worker):
    with StandInDaemon(host, Acquire={"refusal": {"reason": "WOULD_DEADLOCK"}}):
        assert refusal_in(start_worker().ask("acquire 1GiB"))[0] == "WOULD_DEADLOCK"


def test_run_says_what_to_do_about_a_deadlock(host):
    with StandInDaemon(host, Acquire={"refusal": {"reason": "WOULD_DEADLOCK"}}):
        said = host.cli("run", "--mem", "40GiB", "--", "true", status=125).stderr
    assert all(way in said for way in ("without `gpuadmit run`", "--mem", "--wait"))
    assert max(map(len, said.splitlines())) <= 80


def test_a_python_refusal_has_the_waiter_ahead(host):
    ahead = {"waiter": {"bytes": 70 * GiB, "name": "big", **ALICE}, "blocking_grants": [SERVER]}
    refusal = {"reason": "QUEUED_AHEAD", "waiter_ahead": ahead}

    def waiter_ahead():
        with pytest.raises(gpuadmit.Refused) as caught:
            gpuadmit.Client(host.socket).acquire("1GiB")
        return pickle.loads(pickle.dumps(caught.value)).waiter_ahead

    with StandInDaemon(host, Acquire={"refusal": refusal}):
        big = gpuadmit.Use("GRANTED", 70 * GiB, 4121, "alice", "big", "")
        assert waiter_ahead() == gpuadmit.WaiterAhead(big, (gpuadmit.Use(**SERVER),), None)
        ahead["steps_aside_in_ms"] = 5
        assert waiter_ahead().steps_aside_in_ms == 5
        del refusal["waiter_ahead"]
        assert waiter_ahead() is None


@pytest.fixture
def self_waits(host):
    """Grants what does not wait. All else waits for itself until `over` is set."""

    def acquire(request):
        if not request.wait_ms:
            return {"grant": {"id": "7-7", "bytes": request.bytes}}
        daemon.over.wait(60)
        return {"refusal": {"reason": "WAIT_ELAPSED"}}

    def list_grants(_):
        waiter = {"state": "WAITING_FOR_ITSELF", "position": 1, "gpu_count": 1, "bytes": 40 * GiB}
        asked = [one for one in daemon.requests["Acquire"] if one.wait_ms]
        return {"waiters": [waiter | {"request_id": one.request_id} for one in asked]}

    with StandInDaemon(host, Acquire=acquire, ListGrants=list_grants) as daemon:
        daemon.over = threading.Event()
        yield daemon
        daemon.over.set()


@pytest.mark.parametrize("words", [["run", "--", "true"], ["acquire"]])
def test_a_command_says_when_it_waits_for_its_own_holder(host, self_waits, words):
    process = host.spawn("gpuadmit", words[0], "--mem", "40GiB", "--wait", "1h", *words[1:])
    line = process.line(process.stderr)
    assert names(line, "40.0 GiB", "1 of 1", "own holder")


def test_a_notebook_cell_that_is_run_again_is_told_once(host, self_waits):
    cell = 'grant = gpuadmit.acquire("40GiB"{})\n'
    program = "import gpuadmit\n" + cell.format("") + cell.format(', wait="1h"')
    process = host.spawn(sys.executable, "-c", program)
    assert names(process.line(process.stderr), "own grants", "release 7-7")
    self_waits.over.set()
    assert "own grants" not in process.finish().stderr
    assert len(self_waits.requests["ListGrants"]) == 1


@pytest.mark.parametrize(("then", "listings"), [("pass", 1), ("await grant.release()", 0)])
def test_the_queue_is_listed_once_for_many_waiters_and_only_by_a_holder(
    host, self_waits, then, listings
):
    program = f"""if True:
        import asyncio, gpuadmit
        async def main():
            grant = await gpuadmit.aio.acquire("40GiB")
            {then}
            await asyncio.sleep(1.5)
            tasks = [asyncio.create_task(gpuadmit.aio.acquire("40GiB", wait="1h", devices=0))
                     for _ in range(20)]
            await asyncio.sleep(3)
            print(flush=True)
            await asyncio.wait(tasks)
        asyncio.run(main())"""
    host.spawn(sys.executable, "-c", program).line()
    eventually(lambda: len(self_waits.requests["ListGrants"]) == listings)
