"""The Python package under asyncio."""

import asyncio
import threading
import time

import pytest

import gpuadmit
from harness import GiB, eventually


async def until(condition):
    return await asyncio.to_thread(eventually, condition)


def test_asyncio_has_the_whole_life_of_a_grant(local):
    async def live():
        async with gpuadmit.aio.acquire("20GiB", gate=True) as grant:
            await grant.mark_ready()
            await grant.resize("30GiB")
            assert [(one["gate"], one["bytes"]) for one in local.grants()] == [("READY", 30 * GiB)]
            assert grant.try_reserve("30GiB")
            assert (await gpuadmit.aio.status())[0].granted_bytes == 30 * GiB
            with pytest.raises(gpuadmit.Refused, match="granted") as caught:
                await gpuadmit.aio.acquire("60GiB")
            assert caught.value.reason == "INSUFFICIENT_MEMORY"
        assert local.grants() == []

    asyncio.run(live())


def test_more_tasks_wait_than_the_loop_has_threads(local):
    async def take_a_turn():
        async with gpuadmit.aio.acquire("50GiB", wait="forever") as grant:
            return grant.id

    async def take_turns():
        first = await gpuadmit.aio.acquire("50GiB")
        turns = asyncio.gather(*(take_a_turn() for _ in range(40)))
        await until(lambda: len(local.waiters()) == 40)
        await first.release()
        return await turns

    assert len(set(asyncio.run(take_turns()))) == 40
    assert local.grants() == []


def test_a_cancelled_task_leaves_no_waiter_and_no_grant(local):
    async def cancel():
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(gpuadmit.aio.acquire("50GiB", wait="forever"), 0.1)
        assert local.waiters() == []
        task = asyncio.create_task(gpuadmit.aio.acquire("50GiB", wait="forever"))
        await until(local.waiters)
        # With the loop blocked, the grant arrives and the task cannot take it.
        local.cli("release", first["id"])
        eventually(local.grants)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert local.grants() == []

    first = local.grant("50GiB")
    asyncio.run(cancel())


def test_a_thousand_waiters_take_no_threads_and_are_cancelled_without_stalling_the_loop(local):
    def waiter_count():
        return local.api.GetStatus().waiter_count

    async def cancel_all():
        threads = threading.active_count()
        waits = [gpuadmit.aio.acquire("50GiB", wait="forever") for _ in range(1000)]
        tasks = [asyncio.create_task(wait) for wait in waits]
        await until(lambda: waiter_count() == 1000)
        for task in tasks:
            task.cancel()
        longest_turn, most_threads = 0, 0
        while not all(task.done() for task in tasks):
            began = time.monotonic()
            await asyncio.sleep(0.005)
            longest_turn = max(longest_turn, time.monotonic() - began)
            most_threads = max(most_threads, threading.active_count())
        print(f"the longest turn of the loop took {longest_turn:.3f} s")
        assert all(task.cancelled() for task in tasks)
        assert most_threads <= threads + 5
        assert longest_turn < 3

    first = local.grant("50GiB")
    asyncio.run(cancel_all())
    eventually(lambda: waiter_count() == 0)
    local.cli("release", first["id"])
    assert local.grants() == []


def test_resizes_of_one_grant_at_once_take_turns(local):
    async def resize():
        async with gpuadmit.aio.acquire("1GiB") as grant:
            await asyncio.gather(*(grant.resize(size * GiB) for size in range(2, 10)))
            assert local.grants()[0]["bytes"] == grant.bytes > GiB
            assert grant.try_reserve(grant.bytes + 1) is None
            assert grant.try_reserve(grant.bytes)

    asyncio.run(resize())


def test_a_lease_is_renewed_while_the_loop_is_blocked(local):
    async def block():
        async with gpuadmit.aio.acquire("1GiB", lease_only=True, ttl="1500ms") as grant:
            local.api.Acquire(bytes=GiB, lease_only=True, ttl_ms=1600)
            eventually(lambda: len(local.grants()) < 2)
            assert local.grant_ids() == [grant.id]

    asyncio.run(block())


def test_a_revocation_reaches_functions_and_coroutines_on_the_loop(local):
    async def listen():
        told = asyncio.Queue()
        async with gpuadmit.aio.acquire("1GiB") as grant:
            grant.on_revoked(lambda why: told.put_nowait(asyncio.get_running_loop()))
            grant.on_revoked(told.put)
            local.sim("xid", 0, 119)
            assert await told.get() is asyncio.get_running_loop()
            why = await told.get()
            assert (why.reason, "Xid 119" in why.message) == ("DEVICE_FAULTED", True)

    asyncio.run(listen())
