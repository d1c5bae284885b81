"""A caller's view of the cluster's GPUs, from Ray's figures and each host's ledger."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from gpuadmit._errors import Error, InvalidArgument, Refused
from gpuadmit._ray_choice import Gpu, Need, choose, describe, large_enough
from gpuadmit._ray_host import PREFIX, TASK, survey
from gpuadmit._ray_worker import Order, own_order

# Ray's figures lag by about this, so a view is kept while calls come faster, but not for ever.
_LAG_S = 0.5
_OLDEST_VIEW_S = 5
_SURVEY_LIMIT_S = 20

Node = dict[str, Any]


def _gpus_of(node: Node) -> dict[str, int]:
    own = {name: size for name, size in node["Resources"].items() if name.startswith(PREFIX)}
    return {name.removeprefix(PREFIX): int(size) for name, size in own.items()}


def _survey_nodes(nodes: list[Node]) -> list[tuple[Node, Gpu]]:
    task = ray.remote(num_cpus=0, max_retries=0)(survey)
    places = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in nodes]
    answers = [task.options(scheduling_strategy=place).remote() for place in places]
    _, late = ray.wait(answers, num_returns=len(answers), timeout=_SURVEY_LIMIT_S)
    found = []
    for node, answer in zip(nodes, answers, strict=True):
        seen, problem = {}, "its daemon does not grant it"
        try:
            if answer in late:
                ray.cancel(answer)
                problem = f"its node has not answered in {_SURVEY_LIMIT_S} s"
            else:
                seen = {gpu.uuid: gpu for gpu in ray.get(answer)}
        except (Error, ray.exceptions.RayError) as error:
            problem = str(error).strip().rpartition("\n")[2]
        for uuid, total in _gpus_of(node).items():
            gpu = seen.get(uuid, Gpu(uuid, total, problem=problem))
            gpu.total = total
            found.append((node, gpu))
    return found


class Placer:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._view: list[tuple[Node, Gpu]] = []
        self._queued: Counter[str] = Counter()
        # Actors that no figure may show yet, by a call that returns once they have started or died.
        self._starting: dict[Any, Order] = {}
        self._job: object = None
        self._looked_at = self._placed_at = float("-inf")

    def place(
        self,
        need: Need,
        wait_s: float,
        suits: Callable[[Node], bool],
        submit: Callable[[str], tuple[Order, Any]],
    ) -> Any:
        """Gives `submit` a GPU's UUID, and returns Ray's answer to that.

        Submitted work cannot move. So while no GPU will have room, it is the caller who waits.
        """
        began, has_warned = time.monotonic(), False
        while True:
            with self._lock:
                gpus = large_enough(self._gpus(suits), need)
                if gpu := choose(gpus, need, self._queued):
                    order, answer = submit(gpu.uuid)
                    if need.is_actor:
                        self._starting[answer.__ray_ready__.remote()] = order
                    self._placed_at = time.monotonic()
                    return answer
                problem = f"no GPU will have {need.mib} MiB when Ray's running tasks have ended"
                figures, waited_s = describe(gpus), self._looked_at - began
            if waited_s > max(wait_s, _LAG_S):
                raise Refused(problem, "WAIT_ELAPSED", True, arithmetic=figures)
            if waited_s > _LAG_S and not has_warned:
                logging.getLogger("gpuadmit").warning("waiting, since %s:\n%s", problem, figures)
                has_warned = True
            time.sleep(_LAG_S)

    def _gpus(self, suits: Callable[[Node], bool]) -> list[Gpu]:
        # This starts Ray where its own remote() would.
        context, now = ray.get_runtime_context(), time.monotonic()
        if (job := (context.gcs_address, context.get_worker_id())) != self._job:
            self._job, self._starting, self._looked_at = job, {}, float("-inf")
        if now - self._placed_at > _LAG_S or now - self._looked_at > _OLDEST_VIEW_S:
            self._look()
        gpus = [gpu for node, gpu in self._view if suits(node)]
        if not gpus:
            raise InvalidArgument(
                "no node with a GPU of gpuadmit has the CPUs, the memory, the "
                "resources or the node id that were asked for"
            )
        return gpus

    def _look(self) -> None:
        nodes = [node for node in ray.nodes() if node["Alive"] and _gpus_of(node)]
        if not nodes:
            raise InvalidArgument(
                "no Ray node has a GPU of gpuadmit; start each with "
                '--resources="$(python -m gpuadmit.ray)"'
            )
        if calls := list(self._starting):
            for call in ray.wait(calls, num_returns=len(calls), timeout=0)[0]:
                del self._starting[call]
        self._view = _survey_nodes(nodes)
        available, own = ray.available_resources(), own_order()
        for _, gpu in self._view:
            here = [order for order in self._starting.values() if order.uuid == gpu.uuid]
            unseen = sum(order.mib for order in here if order.key not in gpu.holders)
            in_use = gpu.total - int(available.get(PREFIX + gpu.uuid, 0))
            gpu.room = min(gpu.room, gpu.total) - max(in_use, gpu.held + unseen)
            gpu.room_after_tasks -= unseen
            # A task may wait for the work that it submits.
            if own and own.uuid == gpu.uuid and own.label.startswith(TASK):
                gpu.room_after_tasks -= own.mib
        self._looked_at = time.monotonic()


placer = Placer()
