"""Request traces played through the policy of `gpuadmit serve`, on their own clock.

A file has the columns of `lora_request_trace.csv` in cluster-trace-v2026-GenAI of the Alibaba
Cluster Trace Program (Lin et al., SoCC 2025).
"""

import itertools
import math
import random
import re
from datetime import datetime, timezone

from servers import measure
from traces import read_rows

COLUMNS = ("gmt_create", "exec_time_seconds", "checkpoint_model_version_id")
ROOM = 12
DAY = 86400


def request_of(row):
    """Arrival and length in seconds, and the model."""
    created, length, model = (row[column].strip() for column in COLUMNS)
    try:
        arrival = datetime.fromisoformat(created)
    except ValueError:
        raise ValueError(f"gmt_create: {created!r} is not like 2024-11-15 16:57:50") from None
    if not re.fullmatch(r"\d+\.?\d*([eE][-+]?\d+)?", length) or float(length) > DAY:
        raise ValueError(f"exec_time_seconds: {length!r} is not a number from 0 to {DAY}")
    if not model:
        raise ValueError("checkpoint_model_version_id is empty")
    return arrival.replace(tzinfo=arrival.tzinfo or timezone.utc).timestamp(), float(length), model


def read_requests(path):
    if not (requests := sorted(read_rows(path, COLUMNS, request_of), key=lambda one: one[0])):
        raise ValueError(f"{path}: has no request")
    if requests[-1][0] - requests[0][0] > 3650 * DAY:
        raise ValueError(f"{path}: spans more than ten years")
    return requests


def generated_requests():
    """Some days of bursts, for 60 models of which a few are popular."""
    pick, requests, start = random.Random(1), [], 0
    weights = [1 / rank**1.5 for rank in range(1, 61)]
    for model in pick.choices(range(60), weights, k=1000):
        start += pick.expovariate(1 / 300)
        pauses = (pick.expovariate(1 / 90) for _ in range(pick.choice([1, 1, 2, 8])))
        requests += [
            (start + at, pick.uniform(5, 40), model) for at in itertools.accumulate(pauses)
        ]
    return sorted(requests)


def unloaded_under(requests, knows_future):
    """The least recently used model goes, or the one needed last. Busy ones are kept longest."""
    following, next_use = [], {}
    for place in reversed(range(len(requests))):
        following.append(next_use.get(requests[place][2], math.inf))
        next_use[requests[place][2]] = place
    ranks, busy_until, misses = {}, {}, 0
    for place, (arrival, length, model) in enumerate(requests):
        misses += model not in ranks
        if model not in ranks and len(ranks) == ROOM:
            del ranks[min(ranks, key=lambda one, now=arrival: (busy_until[one] > now, ranks[one]))]
        ranks[model] = -following[-1 - place] if knows_future else place
        busy_until[model] = max(busy_until.get(model, 0), arrival + length)
    return misses


def play(requests):
    numbers, first = {}, requests[0][0]
    lines = "".join(
        f"{(at - first) * 1000:.0f} {length * 1000:.0f} {numbers.setdefault(model, len(numbers))}\n"
        for at, length, model in requests
    )
    return measure("requests", ROOM, lines=lines)


def replay(traces):
    for name, requests in (traces or {"A generated mix": generated_requests()}).items():
        got = play(requests)
        ours, recent, future = (
            f"{100 * count / len(requests):.2f}%"
            for count in (
                got["unloaded"],
                *(unloaded_under(requests, one) for one in (False, True)),
            )
        )
        print(
            f"{f'{name}, {ROOM} models at a time':<52} {got['answered']:.0f} of {len(requests)} "
            f"answered; {ours} found their model unloaded, against {recent} for least recently "
            f"used and {future} knowing the future"
        )
