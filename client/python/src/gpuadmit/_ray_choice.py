"""Chooses a GPU for a task or an actor. Ray cannot: to it, each GPU is a resource of its own."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from gpuadmit._errors import InvalidArgument


@dataclass
class Gpu:
    """In MiB, contexts included."""

    uuid: str
    total: int
    context: int = 0
    room: int = 0  # now
    room_after_tasks: int = 0  # once the running tasks have ended; actors may never end


def choose(gpus: Sequence[Gpu], size: int, processes: int, queued: Counter[str]) -> Gpu:
    """The emptiest that has room. If none has, the work is shared among those that will have.

    It charges the choice to that GPU's room or to `queued`.
    """
    if not gpus:
        raise InvalidArgument(
            'no Ray node has a GPU of gpuadmit; start each with --resources="$(python -m '
            'gpuadmit.ray)"'
        )
    large = [gpu for gpu in gpus if gpu.total >= size]
    if not large:
        largest = max(gpu.total for gpu in gpus)
        raise InvalidArgument(f"mem: {size} MiB fits no GPU; the largest has {largest} MiB")
    able = [gpu for gpu in large if processes * gpu.context < size]
    if not able:
        least = processes * min(gpu.context for gpu in large)
        raise InvalidArgument(
            f"mem: {size} MiB is too small, since it includes {least} MiB for CUDA contexts"
        )
    emptiest = max(able, key=lambda gpu: gpu.room)
    if emptiest.room >= size:
        emptiest.room -= size
        queued.pop(emptiest.uuid, None)
        return emptiest
    hopeful = [gpu for gpu in able if gpu.room_after_tasks >= size]
    if hopeful:
        next_up = min(hopeful, key=lambda gpu: (queued[gpu.uuid] + size) / gpu.room_after_tasks)
    else:
        next_up = max(able, key=lambda gpu: gpu.room_after_tasks)
    queued[next_up.uuid] += size
    return next_up
