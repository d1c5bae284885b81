"""Recalls, idleness, growth that waits and lingering, in both libraries and under asyncio."""

import asyncio
import re
import signal
import sys

import pytest

import gpuadmit
from harness import ROOT, GiB, eventually
from harness.commands import names
from harness.workers import refusal_in

[SLEEPER] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/recalls.md").read_text(), re.DOTALL)
# The model is a child that uses the simulated GPU, and fails if the memory is not there.
PRELUDE = """
import atexit, queue, subprocess, sys, threading, gpuadmit
class Model:
    child = None
    def use(self, size):
        if not self.child:
            self.child = subprocess.Popen(
                ["gpuadmit-sim", "use", "0", "0"], stdin=-1, stdout=-1, text=True, bufsize=1
            )
            atexit.register(self.child.kill)
            self.child.stdout.readline()
        print(size, file=self.child.stdin)
        assert self.child.stdout.readline() == "ok\\n"
    def sleep(self):
        self.use("1GiB")
        print("asleep", flush=True)
    def answer(self, request):
        self.use("60GiB")
        print("answered", request.strip(), flush=True)
model, inbox = Model(), queue.Queue()
threading.Thread(target=lambda: [*map(inbox.put, sys.stdin), inbox.put(None)]).start()
"""


def test_two_of_the_example_worker_share_a_gpu_that_fits_one(h100):
    assert len(SLEEPER.splitlines()) == 10
    first, second = (h100.spawn(sys.executable, "-c", PRELUDE + SLEEPER) for _ in range(2))
    assert first.ask("0") == "answered 0"
    for turn in range(1, 5):
        assert second.ask(turn) == f"answered {turn}"
        assert first.line() == "asleep"
        first, second = second, first
    assert first.ask("again") == "answered again"
    assert sorted(grant["bytes"] for grant in h100.grants()) == [GiB, 60 * GiB]
    for worker in (first, second):
        done = worker.finish()
        assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def test_an_idle_worker_hears_of_each_recall_once_and_shrinks(h100, worker):
    assert worker.ask("acquire 60GiB grace=5m").startswith("ok")
    assert worker.ask("listen obeying") == "ok"
    for _ in range(2):
        assert worker.ask(f"idle {GiB} can_stop") == "ok"
        assert h100.grants()[0]["idle"] == {"keep_bytes": GiB, "can_stop": True, "worth": 2.5}
        other = h100.grant("40GiB", "--wait", "20s", "--label", "urgent")
        assert worker.line(worker.stderr) == f"recalled {GiB} urgent asks 5; ok"
        assert worker.ask("recall") == "none"
        worker.tell("resize 60GiB 1m")
        eventually(h100.waiters)
        h100.restart().cli("release", other["id"])
        assert (worker.line(), worker.ask("bytes")) == ("ok", f"ok {60 * GiB}")


def test_a_preemptible_worker_sees_its_recall_without_a_callback_or_with_a_later_one(h100, worker):
    assert worker.ask("acquire 60GiB preemptible=1 grace=2m").startswith("ok")
    assert h100.grants()[0]["priority"] == -1
    waiter = h100.waiter("40GiB", "--label", "urgent")
    eventually(lambda: worker.ask("recall") == "ok 0")
    h100.restart()
    assert (worker.ask("busy"), worker.ask("recall")) == ("ok", "ok 0")
    assert worker.ask("listen obeying") == "ok"
    assert worker.line(worker.stderr) == "recalled 0 urgent preempts 2; ok"
    assert waiter.finish().returncode == 0


@pytest.mark.parametrize("line", ["busy", "resize 60GiB 1m"])
def test_a_worker_declines(h100, worker, line):
    assert worker.ask("acquire 60GiB").startswith("ok")
    assert worker.ask("idle 0") == "ok"
    h100.waiter("40GiB")
    eventually(lambda: worker.ask("recall") == "ok 0")
    assert (worker.ask(line), worker.ask("recall")) == ("ok", "none")
    assert worker.ask("idle 61GiB").startswith("InvalidArgument keep_bytes")


def test_a_growth_that_is_cancelled_or_runs_out_leaves_the_queue(h100, worker):
    h100.grant("60GiB")
    assert worker.ask("acquire 10GiB").startswith("ok")
    assert refusal_in(worker.ask("resize 40GiB 100ms")) == ("WAIT_ELAPSED", True)
    worker.tell("resize 40GiB 1h")
    eventually(h100.waiters)
    worker.send_signal(signal.SIGINT)
    assert worker.line().startswith("Cancelled")
    eventually(lambda: not h100.waiters())
    assert worker.ask("bytes") == f"ok {10 * GiB}"


def test_a_worker_that_yields_gives_up_the_growth_that_it_waits_for(h100, worker):
    h100.grant("30GiB")
    grant = worker.ask("acquire 40GiB").split()[1]
    assert worker.ask("listen obeying") == "ok"
    worker.tell("resize 60GiB 1h")
    eventually(h100.waiters)
    h100.cli("idle", grant, "--keep", "1GiB")
    h100.grant("30GiB", "--wait", "20s", "--priority", "1")
    answer = worker.line()
    assert (refusal_in(answer)[0], "another resize" in answer) == ("WAIT_ELAPSED", True)
    assert worker.line(worker.stderr).endswith("; ok")


def test_a_grant_that_is_recalled_at_the_gate_is_given_back(h100, worker):
    h100.grant("1GiB", "--gate")
    worker.tell("acquire 60GiB preemptible=1 gate=1")
    eventually(lambda: len(h100.grants()) == 2)
    h100.grant("40GiB", "--wait", "20s", "--label", "urgent")
    answer = worker.line()
    assert refusal_in(answer) == ("GRANT_ENDED", True)
    assert names(answer, "recalled", "urgent")


@pytest.mark.parametrize(("line", "lingers"), [("drop", [True]), ("release", [])])
def test_the_end_of_a_scope_lingers_and_a_release_does_not(h100, worker, line, lingers):
    assert worker.ask("acquire 60GiB linger=5m label=chat").startswith("ok")
    assert worker.ask(line) == "ok"
    assert [grant["lingers_for_ms"] > 0 for grant in h100.grants()] == lingers


def test_python_means_a_priority_of_zero_and_tells_what_waiting_would_recall(local):
    with gpuadmit.acquire("60GiB", preemptible=True, priority=0) as grant:
        assert local.grants()[0]["priority"] == 0
        with pytest.raises(gpuadmit.InvalidArgument, match=r"^keep: "):
            grant.set_idle("lots")
        grant.set_idle("10GiB")
        with pytest.raises(gpuadmit.Refused) as caught:
            gpuadmit.acquire("40GiB")
        assert [(use.grant_id, use.bytes) for use in caught.value.would_recall] == [
            (grant.id, 50 * GiB)
        ]


def test_under_asyncio_one_model_sleeps_for_another_and_a_cancelled_growth_leaves(local):
    async def main():
        async with gpuadmit.aio.acquire("60GiB") as awake, gpuadmit.aio.acquire("1GiB") as asleep:
            awake.on_recalled(lambda recall: awake.resize(recall.keep_bytes))
            await awake.set_idle("1GiB")
            await asleep.resize("60GiB", wait="20s")
            await asleep.set_busy()
            growth = asyncio.create_task(awake.resize("60GiB", wait="forever"))
            await asyncio.to_thread(eventually, local.waiters)
            growth.cancel()
            await asyncio.to_thread(eventually, lambda: not local.waiters())
            return awake.bytes, asleep.bytes

    assert asyncio.run(main()) == (GiB, 60 * GiB)
