"""Judges whether memory, descriptors and the stored state level off."""

import itertools
import statistics
from dataclasses import dataclass

MiB = 1 << 20
# The least share of the run that the last process of each name must have lived.
LEAST_LIVES = {"daemon": 0.55, "probe": 0.2, "serve": 0.9}
MOST_MEMORY_GROWTH = {"daemon": 2 * MiB, "probe": MiB / 2, "serve": MiB / 2}
# Descriptors follow the load. The count at rest finds the leaks that are smaller than this.
MOST_DESCRIPTOR_GROWTH = 16
# After the first copy of the log, SQLite keeps that connection's descriptor for the next one.
MOST_GROWTH_AT_REST = {"daemon": 1, "probe": 0, "serve": 0}
MOST_FILE_GROWTH = MiB
# The daemon's journal_size_limit. A log is started again after 8 MiB, so it has no trend to judge.
LONGEST_LOG = 16 * MiB


@dataclass
class Level:
    what: str
    before: float
    after: float
    most_growth: float
    in_bytes: bool = True

    def holds(self):
        return self.after - self.before <= self.most_growth

    def __str__(self):
        scale, digits, unit = (MiB, 2, " MiB") if self.in_bytes else (1, 0, "")
        before, after, most = (one / scale for one in (self.before, self.after, self.most_growth))
        return f"{before:.{digits}f} to {after:.{digits}f}{unit} (may grow by {most:g})"


def last_life(samples):
    newest_first = itertools.takewhile(lambda one: one.pid == samples[-1].pid, reversed(samples))
    return list(newest_first)[::-1]


def quarters(life):
    """The second and the last. The first is for warming up."""
    size = max(1, len(life) // 4)
    return life[size : 2 * size] or life, life[-size:]


def trend(life, field):
    return [statistics.median(getattr(one, field) for one in part) for part in quarters(life)]


def life_of(evidence, name):
    return last_life([one for one in evidence["process"] if one.name == name])


def trends(evidence):
    for name in LEAST_LIVES:
        if life := life_of(evidence, name):
            yield Level(f"{name}, memory", *trend(life, "memory"), MOST_MEMORY_GROWTH[name])
            counts = trend(life, "open")
            yield Level(f"{name}, descriptors", *counts, MOST_DESCRIPTOR_GROWTH, in_bytes=False)
    if life := last_life(evidence["state"]):
        yield Level("state, without its logs", *trend(life, "files"), MOST_FILE_GROWTH)


def at_rest(evidence):
    """With no grant, waiter or client, before the load and after it."""
    for one in evidence["at rest"]:
        counts = len(one.before), len(one.after), MOST_GROWTH_AT_REST[one.name]
        yield Level(f"{one.name}, descriptors at rest", *counts, in_bytes=False)


def longest_log(evidence):
    return max((one.longest_log for one in evidence["state"]), default=0)


def doubts(evidence, seconds, most_request_ids):
    """Why the trends would prove nothing."""
    for name, least in LEAST_LIVES.items():
        life = life_of(evidence, name)
        if not life or life[-1].time - life[0].time < least * seconds:
            yield f"the last {name} was not measured for {least:.0%} of the run"
    if life := last_life(evidence["state"]):
        first = quarters(life)[0][0]
        if first.oldest_event == 1:
            yield "the history had not reached its bound when the comparison began"
        if sum(one.count for one in evidence["pairs"] if one.time < first.time) < most_request_ids:
            yield "the request ids had not reached their bound when the comparison began"
