"""Ray's tasks and actors, placed by GPU memory. It needs the extra: pip install "gpuadmit[ray]".

ray start --num-gpus=0 --resources="$(python -m gpuadmit.ray)" ...

@gpuadmit.ray.remote(mem="10GiB")
def embed(texts): ...
"""

from __future__ import annotations

import functools
import inspect
import json
import sys
from collections.abc import Callable
from secrets import token_hex
from typing import Any, NoReturn

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from gpuadmit._errors import Error, InvalidArgument
from gpuadmit._ray_choice import Need
from gpuadmit._ray_host import ACTOR, PREFIX, TASK, resources
from gpuadmit._ray_placer import Node, placer
from gpuadmit._ray_stand_ins import for_actor, for_task
from gpuadmit._ray_worker import Order, grant
from gpuadmit._request import request_of
from gpuadmit._units import Duration, MiB, Size

__all__ = ["Remote", "grant", "remote", "resources"]

_LONGEST_NAME = 60  # in letters, so that any fits a label
_OWN_OPTIONS = ("mem", "processes", "wait")
_BY_NODE = "the GPU decides the node; narrow that with resources or NodeAffinitySchedulingStrategy"
_REFUSED_OPTIONS = {
    **dict.fromkeys(
        ("accelerator_type", "label_selector", "fallback_strategy", "placement_group"), _BY_NODE
    ),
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


def _suits(options: dict[str, Any], node: Node) -> bool:
    needs = {"CPU": options["num_cpus"], "memory": options.get("memory")}
    needs |= options.get("resources") or {}
    strategy: Any = options.get("scheduling_strategy")
    if hasattr(strategy, "node_id") and not strategy.soft and strategy.node_id != node["NodeID"]:
        return False
    return all(node["Resources"].get(name, 0) >= (count or 0) for name, count in needs.items())


class Remote:
    """What remote() makes of a function or a class."""

    def __init__(self, code: _Code, options: dict[str, Any]) -> None:
        for name, reason in _REFUSED_OPTIONS.items():
            if name in options:
                raise InvalidArgument(f"{name} cannot be set: {reason}")
        strategy = options.get("scheduling_strategy") or ""
        if not isinstance(strategy, str | NodeAffinitySchedulingStrategy):
            raise InvalidArgument(f"scheduling_strategy: {_BY_NODE}")
        try:
            size = request_of("Acquire", size=options["mem"]).bytes
        except InvalidArgument as error:
            raise InvalidArgument(f"mem: {str(error).removeprefix('size: ')}") from None
        request = request_of("Acquire", processes=options["processes"], wait=options["wait"])
        if not request.processes:
            raise InvalidArgument("processes: it must be 1 or more")
        self._code = code
        self._options = options
        self._need = Need(-(-size // MiB), request.processes, inspect.isclass(code.target))
        self._wait_s: float = request.wait_ms / 1000

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(f"call {self._code.target.__name__}.remote() instead")

    def __getattr__(self, name: str) -> Any:
        """A class's constants and static methods."""
        if "_code" not in vars(self) or (name.startswith("__") and name != "__name__"):
            raise AttributeError(name)
        return getattr(self._code.target, name)

    def __mro_entries__(self, bases: object) -> NoReturn:
        raise TypeError(f"{self.__name__} is remote; inherit from a class without the decorator")

    def options(self, **options: Any) -> Remote:
        """As in Ray, and also mem, processes and wait."""
        return Remote(self._code, self._options | options)

    def remote(self, *args: Any, **kwargs: Any) -> Any:
        """As in Ray, but it chooses the GPU now, and waits while none will have room."""
        target, need = self._code.target, self._need
        inspect.signature(target).bind(*args, **kwargs)
        code = self._code.remote()
        options = {name: one for name, one in self._options.items() if name not in _OWN_OPTIONS}
        label = (ACTOR if need.is_actor else TASK) + target.__name__[:_LONGEST_NAME]

        def submit(uuid: str) -> tuple[Order, Any]:
            order = Order(uuid, need.mib, need.processes, self._wait_s, label, token_hex(8))
            sizes = (options.get("resources") or {}) | {PREFIX + uuid: need.mib}
            # This also keeps it from a worker in which other work has started CUDA.
            setting = dict(options.get("runtime_env") or {})
            setting["env_vars"] = setting.get("env_vars", {}) | {"CUDA_VISIBLE_DEVICES": uuid}
            placed = code.options(**options | {"resources": sizes, "runtime_env": setting})
            return order, placed.remote(order, *args, **kwargs)

        return placer.place(need, self._wait_s, functools.partial(_suits, options), submit)


def remote(
    *, mem: Size, processes: int = 1, wait: Duration = "10m", **options: Any
) -> Callable[[Any], Remote]:
    """As ray.remote, for work that needs `mem` of one GPU, with the contexts of its `processes`.

    Its worker takes the grant first. Refused is raised if there is no room within `wait`.
    """

    def decorate(target: Any) -> Remote:
        if inspect.iscoroutinefunction(target) or inspect.isasyncgenfunction(target):
            raise TypeError("Ray has no async tasks; make it the method of an actor")
        # Ray would have an actor with a resource hold a CPU for life.
        usual = {"num_cpus": 0 if inspect.isclass(target) else 1} | options
        own = {"mem": mem, "processes": processes, "wait": wait}
        # Ray takes that one only with the class.
        each_time = {name: one for name, one in usual.items() if name != "concurrency_groups"}
        return Remote(_Code(target, usual), each_time | own)

    return decorate


if __name__ == "__main__":
    try:
        print(json.dumps(resources()))
    except Error as error:
        sys.exit(f"error: {error}")
