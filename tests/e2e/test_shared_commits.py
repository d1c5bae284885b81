"""Calls that queue up behind a slow disk, and are then stored and answered together."""

import contextlib

import grpc
import pytest

from harness import GiB, eventually, gpu, machine

ON_FIRST = {"bytes": GiB, "devices": ["0"]}


@pytest.fixture
def two(host):
    return host.start(machine(gpu(), gpu()), "[defaults]\nmax_active_attempts = 1")


@contextlib.contextmanager
def stalled(host):
    """Blocks the ledger on the second GPU's new generation."""

    def is_stalled():
        try:
            host.api.ListGrants(timeout=0.5)
        except grpc.RpcError:
            return True
        return False

    with host.dead_disk():
        attach = host.api.future("Attach", was_reset=["1"])
        eventually(is_stalled)
        yield
    attach.result()


def arrive(host, name, **fields):
    """Starts a call, and follows it with one that needs no ledger, so that it has arrived."""
    call = host.api.future(name, **fields)
    host.api.ListRecords()
    return call


def test_more_calls_than_share_one_commit_are_all_answered_and_stored(two):
    held = two.api.Acquire(**ON_FIRST).grant
    with stalled(two):
        releases = [two.api.future("Release", grant_id=held.id) for _ in range(100)]
    assert sum(release.result().released for release in releases) == 1
    assert two.restart().grants() == []


def test_a_repeat_is_never_given_a_grant_that_is_being_abandoned(two):
    held = two.api.Acquire(**ON_FIRST).grant
    request = ON_FIRST | {"request_id": "job", "wait_ms": 30_000}
    first = two.api.future("Acquire", **request)
    eventually(two.waiters)
    with stalled(two):
        release = arrive(two, "Release", grant_id=held.id)
        first.cancel()
        repeat = arrive(two, "Acquire", **request)
    assert release.result().released
    assert [repeat.result().grant.id] == two.grant_ids()


def test_a_new_watcher_is_not_sent_the_news_of_one_that_has_gone(two):
    held = two.api.Acquire(**ON_FIRST).grant
    gone = two.api.WatchGrant(grant_id=held.id)
    next(gone)
    with stalled(two):
        resizes = [arrive(two, "Resize", grant_id=held.id, bytes=2 * GiB)]
        gone.cancel()
        two.api.ListRecords()
        resizes.append(arrive(two, "Resize", grant_id=held.id, bytes=3 * GiB))
        watch = two.api.WatchGrant(grant_id=held.id)
        two.api.ListRecords()
    assert [resize.result().grant.bytes for resize in resizes] == [2 * GiB, 3 * GiB]
    (grant,) = two.grants()
    two.cli("release", held.id)
    *_, last_alive, ended = (state.grant for state in watch)
    assert (last_alive.bytes, ended.HasField("ending")) == (grant["bytes"], True)
