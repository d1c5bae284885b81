"""Ray's tasks and actors, placed by GPU memory. It needs the extra: pip install "gpuadmit[ray]".

ray start --num-gpus=0 --resources="$(python -m gpuadmit.ray)" ...

@gpuadmit.ray.remote(mem="10GiB")
def embed(texts): ...
"""

from __future__ import annotations

import inspect
import json
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import ray

from gpuadmit._errors import Error, InvalidArgument
from gpuadmit._ray_host import ACTOR, PREFIX, TASK, Order, grant, resources
from gpuadmit._ray_placer import placer
from gpuadmit._ray_stand_ins import for_actor, for_task
from gpuadmit._request import request_of
from gpuadmit._units import Duration, MiB, Size

__all__ = ["Remote", "grant", "remote", "resources"]

_LONGEST_NAME = 60  # in letters, so that any fits a label
_REFUSED_OPTIONS = {
    "num_gpus": "mem takes its place",
    "max_calls": "a worker runs one task, since only its exit frees its CUDA context",
}


class _Code:
    """It is pickled at its first call, when the names that it uses are all defined."""

    def __init__(self, target: Any, options: dict[str, Any]) -> None:
        self.target = target
        self.options = options
        self._remote: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Code, (self.target, self.options)

    def remote(self) -> Any:
        if self._remote is None:
            pickled = ray.cloudpickle.dumps(self.target)
            if inspect.isclass(self.target):
                stand_in, options = for_actor(self.target, pickled), {"num_gpus": 0}
            else:
                stand_in, options = for_task(self.target, pickled), {"max_calls": 1}
            self._remote = ray.remote(**self.options, **options)(stand_in)
        return self._remote


class Remote:
    """What remote() makes of a function or a class."""

    def __init__(self, code: _Code, options: dict[str, Any]) -> None:
        for name, reason in _REFUSED_OPTIONS.items():
            if name in options:
                raise InvalidArgument(f"{name} cannot be set: {reason}")
        self._code = code
        self._options = options
        try:
            size = request_of("Acquire", size=options["mem"]).bytes
        except InvalidArgument as error:
            raise InvalidArgument(f"mem: {str(error).removeprefix('size: ')}") from None
        self._mib = -(-size // MiB)
        if not request_of(
            "Acquire", processes=options["processes"], wait=options["wait"]
        ).processes:
            raise InvalidArgument("processes: it must be 1 or more")

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(f"call {self._code.target.__name__}.remote() instead")

    def options(self, **options: Any) -> Remote:
        """As in Ray, and also mem, processes and wait."""
        return Remote(self._code, self._options | options)

    def remote(self, *args: Any, **kwargs: Any) -> Any:
        """As in Ray. The GPU is chosen now."""
        target, options = self._code.target, dict(self._options)
        inspect.signature(target).bind(*args, **kwargs)
        _, processes, wait = (options.pop(name) for name in ("mem", "processes", "wait"))
        uuid = placer.place(self._mib, processes)
        label = (ACTOR if inspect.isclass(target) else TASK) + target.__name__[:_LONGEST_NAME]
        options["resources"] = (options.get("resources") or {}) | {PREFIX + uuid: self._mib}
        # This also keeps it from a worker in which other work has started CUDA.
        environment = dict(options.get("runtime_env") or {})
        environment["env_vars"] = environment.get("env_vars", {}) | {"CUDA_VISIBLE_DEVICES": uuid}
        options["runtime_env"] = environment
        # Ray takes this one only with the class.
        options.pop("concurrency_groups", None)
        order = Order(uuid, self._mib, processes, wait, label)
        return self._code.remote().options(**options).remote(order, *args, **kwargs)


def remote(
    *, mem: Size, processes: int = 1, wait: Duration = "10m", **options: Any
) -> Callable[[Any], Remote]:
    """As ray.remote, for work that needs `mem` of one GPU, with the contexts of its `processes`.

    Its worker takes the grant first, and raises Refused if the host has no room within `wait`.
    """
    own = {"mem": mem, "processes": processes, "wait": wait}
    return lambda target: Remote(_Code(target, options), options | own)


if __name__ == "__main__":
    try:
        print(json.dumps(resources()))
    except Error as error:
        sys.exit(f"error: {error}")
