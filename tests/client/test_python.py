"""What only the Python package has: its arguments, values, exceptions and threads."""

import copy
import dataclasses
import gc
import os
import pickle
import sys
import threading
import typing
from datetime import timedelta
from importlib import metadata

import pytest

import gpuadmit
from gpuadmit import _values
from harness import H100_GRANTABLE, H100_UUID, H100_VISIBLE, GiB, eventually
from harness.api import methods


def test_a_block_that_raises_releases_its_grant(local):
    with pytest.raises(ZeroDivisionError), gpuadmit.acquire("20GiB", wait="5m") as grant:  # noqa: PT012
        assert local.grant_ids() == [grant.id]
        raise ZeroDivisionError
    assert local.grants() == []
    assert grant.devices == (gpuadmit.GrantDevice(H100_UUID, 0, 0, 1, H100_VISIBLE),)


def test_dropping_the_object_does_not_end_the_grant(local):
    ours = gpuadmit.acquire("20GiB").id
    gc.collect()
    assert local.grant_ids() == [ours]


def test_a_range_gets_the_most_that_fits(local):
    with gpuadmit.Client(local.socket).acquire("1GiB..1TiB", devices=0, label=None) as grant:
        assert grant.bytes == H100_GRANTABLE


@pytest.mark.parametrize(
    ("ttl", "ms"), [("1h30m", 5_400_000), (90, 90_000), (1.1, 1100), (timedelta(minutes=2), 120000)]
)
def test_a_duration_is_text_seconds_or_a_timedelta(local, ttl, ms):
    with gpuadmit.acquire(GiB, ttl=ttl, wait=float("inf")):
        assert local.grants()[0]["ttl_ms"] == ms


@pytest.mark.parametrize(
    ("size", "options", "message"),
    [
        (20, {}, 'size: "20" has no unit; did you mean 20GiB'),
        (-GiB, {}, "size: .* is negative"),
        (1.5, {}, "size: 1.5 is not a size"),
        (True, {}, "size: True is not a size"),
        (None, {}, "size: None is not a size"),
        ("1GiB..lots", {}, 'max_bytes: "lots" is not a size'),
        ("1GiB..2GiB", {"max_bytes": "3GiB"}, "max_bytes: the range"),
        ("1GiB", {"wait": "5"}, 'wait: "5" is not a duration'),
        ("1GiB", {"wait": -1}, "wait: -1 is not a duration"),
        ("1GiB", {"ttl": float("nan")}, "ttl: nan is not a duration"),
        ("1GiB", {"gpu_count": -1}, "gpu_count: cannot be -1"),
        ("1GiB", {"priority": 2**40}, "priority: cannot be"),
        ("1GiB", {"label": 7}, "label: cannot be 7"),
        ("1GiB", {"label": "\udcff"}, "label: cannot be"),
        ("1GiB", {"devices": [0.5]}, "devices: cannot be"),
    ],
)
def test_a_bad_argument_is_named_before_any_call(host, size, options, message):
    with pytest.raises(gpuadmit.InvalidArgument, match=message):
        gpuadmit.Client(host.socket).acquire(size, **options)


def test_an_unknown_keyword_is_a_type_error(host):
    with pytest.raises(TypeError, match="'wiat'"):
        gpuadmit.Client(host.socket).acquire("1GiB", wiat="5m")


def test_a_refusal_has_the_figures_and_survives_pickling(local):
    stranger = local.gpu_process("70GiB")
    local.await_device(foreign_bytes=70 * GiB)
    with pytest.raises(gpuadmit.Refused) as caught:
        gpuadmit.acquire("10GiB")
    refused = pickle.loads(pickle.dumps(caught.value))
    assert (refused.reason, refused.waiting_can_help) == ("INSUFFICIENT_MEMORY", True)
    (device,) = refused.devices
    assert device.available_bytes == 6585227339
    assert [(use.kind, use.pid, use.bytes) for use in device.uses] == [
        ("FOREIGN", stranger.pid, 70 * GiB)
    ]
    assert f"pid {stranger.pid}" in refused.arithmetic
    assert str(refused) == str(caught.value) == f"{refused.message}\n{refused.arithmetic}".strip()


def test_status_agrees_with_the_command_line(local):
    with gpuadmit.acquire("20GiB", lease_only=True, ttl="1h"):
        (ours,), theirs = gpuadmit.status(), local.device()
    assert ours.uses[0].pid is None
    assert ours.granted_bytes == 20 * GiB
    apart = {"uses": None, "fresh": None, "users": None}
    assert dataclasses.asdict(ours) | apart == theirs | apart


def test_the_package_keeps_up_with_the_api(local):
    response = methods()["Acquire"].output_type
    types = response.fields_by_name["refusal"].message_type.file.message_types_by_name
    for kind in (gpuadmit.DeviceStatus, gpuadmit.Use, gpuadmit.WaiterAhead):
        assert list(kind.__annotations__) == [field.name for field in types[kind.__name__].fields]
    enums = {"Refusal": _values.Reason, "DeviceStatus": _values.Health, "Use": _values.UseKind}
    endings = [value.name for value in types["Ending"].enum_types[0].values]
    assert list(typing.get_args(_values.EndReason)) == ["UNKNOWN", *endings[1:]]
    for name, literal in enums.items():
        values = types[name].enum_types[0].values
        assert list(typing.get_args(literal)) == [value.name for value in values][1:]
    assert metadata.version("gpuadmit") == local.api.GetStatus().version


def test_a_reservation_is_given_back_once_however_it_ends(local):
    with gpuadmit.acquire("10GiB") as grant:
        with grant.try_reserve("10GiB") as reservation:
            assert reservation.bytes == 10 * GiB
            with pytest.raises(TypeError, match="cannot be copied"):
                copy.copy(reservation)
        reservation.release()
        del reservation
        assert grant.try_reserve(10 * GiB + 1) is None
        cycle = [grant.try_reserve(10 * GiB)]
        cycle.append(cycle)
        assert grant.try_reserve(1) is None
        del cycle
        gc.collect()
        assert grant.try_reserve(10 * GiB)
        with pytest.raises(gpuadmit.InvalidArgument, match="negative"):
            grant.try_reserve(-1)


def test_a_callback_that_raises_does_not_silence_the_next(local, caplog):
    told = []
    with gpuadmit.acquire("10GiB") as grant:
        grant.on_revoked(lambda why: 1 / 0)
        grant.on_revoked(told.append)
        local.cli("release", grant.id)
        assert [why.reason for why in eventually(lambda: told)] == ["RELEASED"]
    assert "ZeroDivisionError" in caplog.text


def test_grants_and_restarts_leave_no_threads_or_sockets(local):
    def held():
        gc.collect()
        ours = sum(thread.name == "gpuadmit" for thread in threading.enumerate())
        paths = (f"/proc/self/fd/{number}" for number in os.listdir("/proc/self/fd"))
        return ours, sum("socket:" in os.path.realpath(path) for path in paths)

    gpuadmit.acquire("1GiB").release()
    threads, sockets = held()
    for _ in range(3):
        with gpuadmit.acquire("1GiB", ttl="30ms") as grant:
            grant.on_revoked(print)
            local.restart()
            grant.mark_ready()
    eventually(lambda: held()[0] <= threads and held()[1] <= sockets)


def test_an_atexit_handler_can_release(h100):
    program = """if True:
        import atexit, gpuadmit
        grant = gpuadmit.acquire("1GiB", lease_only=True, ttl="1h")
        grant.on_revoked(print)
        atexit.register(grant.release)"""
    done = h100.run(sys.executable, "-c", program)
    assert (done.stdout, done.stderr, h100.grants()) == ("", "", [])


def test_a_finalizer_can_release_while_the_interpreter_exits(h100):
    program = """if True:
        import gpuadmit
        class Model:
            def __init__(self):
                self.grant = gpuadmit.acquire("1GiB", lease_only=True, ttl="1h")
            def __del__(self):
                self.grant.release()
        model = Model()"""
    h100.run(sys.executable, "-c", program)
    assert h100.grants() == []


SLOW_STARTS = """if True:
    import os, threading, time, gpuadmit
    start, begun = threading.Thread.start, threading.Event()
    def start_slowly(thread):
        if threading.current_thread() is threading.main_thread():
            return start(thread)
        os.write(1, b"(")
        begun.set()
        time.sleep(0.3)
        start(thread)
        os.write(1, b")")
    grant = gpuadmit.acquire("1GiB", ttl="{ttl}")
    threading.Thread.start = start_slowly
    {use}
    begun.wait()"""


@pytest.mark.parametrize(
    ("ttl", "use"), [("1h", "grant.on_revoked(print)"), ("2s", "pass")], ids=["watch", "renewal"]
)
def test_the_interpreter_does_not_shut_down_under_a_thread_that_starts(h100, ttl, use):
    printed = h100.run(sys.executable, "-c", SLOW_STARTS.format(ttl=ttl, use=use)).stdout
    assert printed.count("(") == printed.count(")") > 0


def test_the_last_atexit_handler_can_still_wait_for_growth(h100):
    program = """if True:
        import atexit
        atexit.register(lambda: (grant.resize("2GiB", wait="10s"), print(grant.bytes)))
        import gpuadmit
        grant = gpuadmit.acquire("1GiB", ttl="1h")"""
    assert h100.run(sys.executable, "-c", program).stdout == f"{2 * GiB}\n"
