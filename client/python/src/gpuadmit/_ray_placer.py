"""A caller's view of the cluster's GPUs, from Ray's figures and each host's ledger."""

import contextlib
import threading
import time
from collections import Counter
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from gpuadmit._errors import Error
from gpuadmit._ray_choice import Gpu, choose
from gpuadmit._ray_host import PREFIX, survey

# Ray's figures lag by about this, so a view is kept while calls come faster, but not for ever.
_LAG_S = 0.5
_OLDEST_VIEW_S = 5
_SURVEY_LIMIT_S = 20


def _survey_nodes(nodes: list[Any]) -> dict[str, Gpu]:
    """The GPUs of a node that does not answer are left out."""
    task = ray.remote(num_cpus=0, max_retries=0)(survey)
    asked = [
        task.options(
            scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        ).remote()
        for node in nodes
    ]
    answered, _ = ray.wait(asked, num_returns=len(asked), timeout=_SURVEY_LIMIT_S)
    found: dict[str, Gpu] = {}
    for answer in answered:
        with contextlib.suppress(Error, ray.exceptions.RayError):
            found |= {gpu.uuid: gpu for gpu in ray.get(answer)}
    return found


def _look() -> list[Gpu]:
    if not ray.is_initialized():
        ray.init()  # as Ray's own remote() does
    nodes = [
        node
        for node in ray.nodes()
        if node["Alive"] and any(name.startswith(PREFIX) for name in node["Resources"])
    ]
    surveyed = _survey_nodes(nodes) if nodes else {}
    available = ray.available_resources()
    gpus = []
    for name, total in (pair for node in nodes for pair in node["Resources"].items()):
        if name.startswith(PREFIX):
            uuid = name.removeprefix(PREFIX)
            gpu = surveyed.get(uuid, Gpu(uuid, 0))
            gpu.total = int(total)
            gpu.room = min(gpu.room, gpu.total) - int(total - available.get(name, 0))
            gpus.append(gpu)
    return gpus


class Placer:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._gpus: list[Gpu] = []
        self._queued: Counter[str] = Counter()
        self._looked_at = self._placed_at = float("-inf")

    def place(self, mib: int, processes: int) -> str:
        with self._lock:
            now = time.monotonic()
            if now - self._placed_at > _LAG_S or now - self._looked_at > _OLDEST_VIEW_S:
                self._gpus = _look()
                self._looked_at = time.monotonic()
            uuid = choose(self._gpus, mib, processes, self._queued).uuid
            self._placed_at = time.monotonic()
            return uuid


placer = Placer()
