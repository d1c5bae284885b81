"""What is still answered while the disk, /proc or the driver keeps the daemon waiting."""

import concurrent.futures
import contextlib
import signal
import time

import pytest

from harness import GiB, eventually
from harness.namespaces import own_pids
from harness.slow_host import holding, slow_environment

# The log has a header of 32 bytes, and each of its pages one of 24.
CHECKPOINT_BYTES = 32 + 8000 * (24 + 1024)


@pytest.fixture
def slow(host):
    host.start("h100", interval="10s", env=slow_environment(host))
    # To make the usage's database syncs the folder, which must not pass for a checkpoint.
    host.api.Release(grant_id=host.api.Acquire(bytes=1).grant.id)
    host.api.GetUsage()
    return host


def is_refused(host):
    refusal = host.api.Acquire(bytes=1000 * GiB).refusal
    return refusal.reason == refusal.NEVER_FITS


@contextlib.contextmanager
def stalled_checkpoint(host, each_time=lambda: None):
    """The first fsync is that of the copy ahead. Grants go on until the checkpoint waits for it."""
    log = host.state / "state.db-wal"

    def is_due():
        return log.stat().st_size >= CHECKPOINT_BYTES

    def churn():
        while not is_due():
            each_time()
            host.api.Release(grant_id=host.api.Acquire(bytes=1, label="x" * 256).grant.id)

    with concurrent.futures.ThreadPoolExecutor() as pool:
        with holding(host, "sync") as is_held:
            churning = pool.submit(churn)
            eventually(lambda: is_held() and is_due(), timeout=120)
            yield
        churning.result()


@contextlib.contextmanager
def stalled_write(host, _each_time):
    with holding(host, "write") as is_held:
        call = host.api.future("Acquire", bytes=1)
        eventually(is_held)
        yield
    call.result()


@contextlib.contextmanager
def stopped_daemon(host, _each_time):
    host.daemon.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        host.daemon.send_signal(signal.SIGCONT)


def test_status_and_refusals_go_on_during_a_checkpoint(slow):
    with stalled_checkpoint(slow):
        acquire = slow.api.future("Acquire", bytes=GiB)
        assert is_refused(slow)
        assert slow.device()["health"] == "HEALTHY"
        eventually(lambda: GiB in [grant["bytes"] for grant in slow.grants()])
        assert not acquire.done()
    assert acquire.result().grant.id in slow.restart().grant_ids()


@pytest.mark.parametrize("stall", [stopped_daemon, stalled_write, stalled_checkpoint])
def test_a_stall_counts_against_no_lease(slow, stall):
    api = slow.api
    ids = [api.Acquire(bytes=GiB, lease_only=True, ttl_ms=3000).grant.id for _ in range(20)]
    renewed = time.monotonic()

    def renew():
        nonlocal renewed
        if time.monotonic() - renewed > 0.5:
            renewed = time.monotonic()
            assert all(api.Renew(grant_id=grant_id).HasField("grant") for grant_id in ids)

    with stall(slow, renew):
        time.sleep(4)
    assert set(ids) <= {grant.id for grant in api.ListGrants().grants}
    eventually(lambda: set(ids).isdisjoint(slow.grant_ids()))


def test_a_sample_that_hangs_keeps_no_call_past_its_deadline(host):
    api = host.start("h100", interval="1m").api
    grant = api.Acquire(bytes=60 * GiB).grant
    host.sim("hang", 0)
    api.Resize(grant_id=grant.id, bytes=GiB)
    began = time.monotonic()
    refusal = api.Acquire(bytes=60 * GiB, wait_ms=1000).refusal
    assert refusal.reason == refusal.WAIT_ELAPSED
    assert 1 <= time.monotonic() - began < 4
    refusal = api.Resize(grant_id=grant.id, bytes=60 * GiB).refusal
    assert (refusal.reason, refusal.waiting_can_help) == (refusal.INSUFFICIENT_MEMORY, True)
    host.sim("unhang", 0)


def test_status_and_a_refusal_wait_for_no_write_of_their_own(slow):
    with holding(slow, "write") as is_held:
        for _ in range(3):
            assert len(slow.api.GetStatus(fresh=True).devices) == 1
        assert is_refused(slow)
        eventually(is_held)
    eventually(lambda: slow.events("REFUSED"))


def test_a_grant_is_not_answered_before_it_is_written(slow):
    with holding(slow, "write") as is_held:
        acquire = slow.api.future("Acquire", bytes=GiB)
        eventually(is_held)
        slow.api.ListRecords()
        assert not acquire.done()
    assert acquire.result().grant.bytes == GiB


def test_other_calls_go_on_while_a_pid_is_translated(slow):
    script = "gpuadmit acquire --mem 1GiB --pid 1; exec sleep infinity"
    with holding(slow, "link") as is_held:
        slow.spawn(*own_pids(), "sh", "-c", script)
        eventually(is_held)
        assert slow.api.Acquire(bytes=2 * GiB).grant.bytes == 2 * GiB
        assert len(slow.grants()) == 1
    eventually(lambda: len(slow.grants()) == 2)
