"""What Ray runs in place of a user's function or class: it takes the grant, and then loads that.

Loading imports the user's modules, which may use the GPU. So the stand-ins hold only its pickle.
"""

import inspect
import pickle
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

from gpuadmit._ray_worker import Order, take

Function = Callable[..., Any]
# These would change what the stand-in itself is.
_NOT_FORWARDED = (
    "__init__",
    "__new__",
    "__del__",
    "__delattr__",
    "__getattribute__",
    "__init_subclass__",
)


def _named_as(original: Any, stand_in: Any) -> Any:
    for name in ("__name__", "__qualname__", "__module__", "__doc__"):
        setattr(stand_in, name, getattr(original, name))
    # What @ray.method has said.
    for name, value in getattr(original, "__dict__", {}).items():
        if name.startswith("__ray_"):
            setattr(stand_in, name, value)
    return stand_in


def for_task(function: Function, pickled: bytes) -> Any:
    def call(gpuadmit_order: Order, *args: Any, **kwargs: Any) -> Any:
        with take(gpuadmit_order):
            return pickle.loads(pickled)(*args, **kwargs)

    def generate(gpuadmit_order: Order, *args: Any, **kwargs: Any) -> Iterator[Any]:
        with take(gpuadmit_order):
            yield from pickle.loads(pickled)(*args, **kwargs)

    return _named_as(function, generate if inspect.isgeneratorfunction(function) else call)


def _for_method(name: str, method: Function) -> Any:
    """Ray runs a method according to its kind."""

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(self.gpuadmit_actor, name)(*args, **kwargs)

    def generate(self: Any, *args: Any, **kwargs: Any) -> Iterator[Any]:
        yield from call(self, *args, **kwargs)

    async def call_async(self: Any, *args: Any, **kwargs: Any) -> Any:
        return await call(self, *args, **kwargs)

    async def generate_async(self: Any, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        async for item in call(self, *args, **kwargs):
            yield item

    if inspect.isgeneratorfunction(inspect.unwrap(method)):
        return _named_as(method, generate)
    if inspect.isasyncgenfunction(inspect.unwrap(method)):
        return _named_as(method, generate_async)
    return _named_as(method, call_async if inspect.iscoroutinefunction(method) else call)


class _Actor:
    """Ray asks for its truth and its repr() after any error, even one of the constructor."""

    gpuadmit_actor: Any = None

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return type(self).__name__ if self.gpuadmit_actor is None else repr(self.gpuadmit_actor)

    # These two serve __ray_call__.
    def __getattr__(self, name: str) -> Any:
        return getattr(self.gpuadmit_actor, name)

    def __setattr__(self, name: str, value: Any) -> None:
        # Ray's own subclass sets attributes before the actor is there.
        if self.gpuadmit_actor is None:
            vars(self)[name] = value
        else:
            setattr(self.gpuadmit_actor, name, value)


def for_actor(kind: type, pickled: bytes) -> Any:
    def start(self: Any, gpuadmit_order: Order, *args: Any, **kwargs: Any) -> None:
        take(gpuadmit_order)
        self.gpuadmit_actor = pickle.loads(pickled)(*args, **kwargs)

    methods = {
        name: _for_method(name, member)
        for name, member in inspect.getmembers(kind)
        if (inspect.isfunction(member) or inspect.ismethod(member))
        and name not in (*_NOT_FORWARDED, *vars(_Actor))
    }
    start.__name__ = "__init__"
    return _named_as(kind, type(kind.__name__, (_Actor,), methods | {"__init__": start}))
