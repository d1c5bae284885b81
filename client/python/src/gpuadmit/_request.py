"""The arguments of acquire() and of a grant's methods as the API's messages."""

import operator
import os
from collections.abc import Callable, Sequence
from typing import Any, TypedDict

from gpuadmit._api import METHODS, Message
from gpuadmit._errors import InvalidArgument
from gpuadmit._units import (
    Duration,
    Size,
    milliseconds,
    parse_least,
    parse_most,
    parse_request_size,
    parse_size,
    wait_milliseconds,
)


class AcquireOptions(TypedDict, total=False):
    """The keywords of acquire(). None is the default.

    AcquireRequest in gpuadmit/v1/admission.proto describes each.
    """

    max_bytes: Size | None
    devices: str | int | Sequence[str | int] | None
    min_capability: str | None
    gpu_count: int | None
    priority: int | None
    label: str | None
    wait: Duration | None
    request_id: str | None
    pid: int | None
    adopt: bool | None
    lease_only: bool | None
    ttl: Duration | None
    processes: int | None
    streams: int | None
    pack: bool | None
    gate: bool | None
    gate_timeout: Duration | None
    encloses_command: bool | None
    refuse_deadlock: bool | None
    preemptible: bool | None
    grace: Duration | None
    linger: Duration | None
    requeues: str | None
    explicit_priority: bool | None
    cgroup: str | os.PathLike[str] | None
    pods: str | Sequence[str] | None
    accepts_mig: bool | None
    spread: bool | None
    max_time: Duration | None
    yield_when_idle: Duration | None


def _devices(devices: Any) -> list[str]:
    several = [devices] if isinstance(devices, str | int) else devices
    return [one if isinstance(one, str) else str(operator.index(one)) for one in several]


_CONVERSIONS: dict[str, tuple[str, Callable[[Any], object]]] = {
    "size": ("bytes", parse_request_size),
    "max_bytes": ("max_bytes", parse_most),
    "devices": ("devices", _devices),
    "cgroup": ("cgroup", os.fspath),
    "pods": ("pods", lambda pods: [pods] if isinstance(pods, str) else pods),
    "wait": ("wait_ms", wait_milliseconds),
    "ttl": ("ttl_ms", milliseconds),
    "gate_timeout": ("gate_timeout_ms", milliseconds),
    "grace": ("grace_ms", milliseconds),
    "linger": ("linger_ms", milliseconds),
    "max_time": ("max_time_ms", wait_milliseconds),
    "yield_when_idle": ("yield_when_idle_ms", milliseconds),
    "keep": ("keep_bytes", lambda size: parse_size(size) and parse_request_size(size)),
}


def to_api(size: Size, options: AcquireOptions) -> Message:
    given: dict[str, object] = {}
    least = size
    if isinstance(size, str) and ".." in size:
        least, _, given["max_bytes"] = size.partition("..")
    try:
        sizes = parse_least(least)
    except InvalidArgument as error:
        raise InvalidArgument(f"size: {error}") from None
    for name, value in options.items():
        if name not in AcquireOptions.__annotations__:
            raise TypeError(f"acquire() got an unexpected keyword argument {name!r}")
        if value is not None:
            if name in given:
                raise InvalidArgument(f"{name}: the range {size} gives it already")
            given[name] = value
    if given.get("preemptible") and "priority" in given:
        given["explicit_priority"] = True
    given.setdefault("accepts_mig", True)
    request = request_of("Acquire", **given)
    request.MergeFrom(METHODS["Acquire"].request(**sizes))
    return request


def request_of(method: str, **given: object) -> Message:
    """An error names the argument."""
    kind = METHODS[method].request
    request = kind()
    for name, value in given.items():
        key, convert = _CONVERSIONS.get(name, (name, lambda same: same))
        try:
            request.MergeFrom(kind(**{key: convert(value)}))
        except InvalidArgument as error:
            raise InvalidArgument(f"{name}: {error}") from None
        except (TypeError, ValueError, OverflowError) as error:
            raise InvalidArgument(f"{name}: cannot be {value!r} ({error})") from None
    return request
