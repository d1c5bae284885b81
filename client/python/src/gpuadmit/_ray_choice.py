"""Chooses a GPU for a task or an actor. Ray cannot: to it, each GPU is a resource of its own."""

import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from gpuadmit._errors import InvalidArgument


@dataclass
class Gpu:
    """In MiB, contexts included."""

    uuid: str
    total: int
    context: int = 0
    room: int = 0  # now
    room_after_tasks: int = 0  # once the running tasks have ended; actors may never end
    held: int = 0  # by Ray's workers
    holders: set[str] = field(default_factory=set)  # the keys of their orders
    problem: str = ""


@dataclass(frozen=True)
class Need:
    mib: int
    processes: int
    is_actor: bool


def large_enough(gpus: Sequence[Gpu], need: Need) -> list[Gpu]:
    large = [gpu for gpu in gpus if gpu.total >= need.mib]
    if not large:
        largest = max(gpu.total for gpu in gpus)
        raise InvalidArgument(f"mem: {need.mib} MiB fits no GPU; the largest has {largest} MiB")
    able = [gpu for gpu in large if need.processes * gpu.context < need.mib]
    if not able:
        least = need.processes * min(gpu.context for gpu in large)
        raise InvalidArgument(
            f"mem: {need.mib} MiB is too small, since it includes {least} MiB for CUDA contexts"
        )
    return able


def choose(gpus: Sequence[Gpu], need: Need, queued: Counter[str]) -> Gpu | None:
    """The emptiest that has room, or else the one whose turn it is of those that will have.

    It charges the choice to that GPU's figures and to `queued`.
    """
    hopeful = [gpu for gpu in gpus if gpu.room_after_tasks >= need.mib]
    if not hopeful:
        return None
    # Callers that know nothing of each other must not break a tie alike.
    random.Random().shuffle(hopeful)
    chosen = max(hopeful, key=lambda gpu: gpu.room)
    if chosen.room >= need.mib:
        chosen.room -= need.mib
        queued.pop(chosen.uuid, None)
    else:
        chosen = min(hopeful, key=lambda gpu: (queued[gpu.uuid] + need.mib) / gpu.room_after_tasks)
        queued[chosen.uuid] += need.mib
    if need.is_actor:
        chosen.room_after_tasks -= need.mib
    return chosen


def describe(gpus: Sequence[Gpu]) -> str:
    """Those with a problem, and then the most promising."""
    best = sorted(gpus, key=lambda gpu: (not gpu.problem, -gpu.room_after_tasks))[:8]
    return "\n".join(
        f"  {gpu.uuid}: " + (gpu.problem or f"{max(0, gpu.room_after_tasks)} of {gpu.total} MiB")
        for gpu in best
    )
