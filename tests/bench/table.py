"""Rounds of measurements, and the lines that report them."""

import statistics
from dataclasses import dataclass


@dataclass
class Scale:
    quick: bool

    def of(self, count):
        return max(1, count // 50) if self.quick else count


def interleave(rounds, **measures):
    """Takes each measure once a round, in an order that alternates, so drift hits all alike."""
    results = {name: [] for name in measures}
    for number in range(rounds):
        for name in reversed(measures) if number % 2 else measures:
            results[name].append(measures[name]())
    return results


def number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def spread(values):
    return f"{number(statistics.median(values))} ({number(min(values))} to {number(max(values))})"


def verdict(values, at_most=None, at_least=None):
    middle = statistics.median(values)
    if at_most is not None:
        return f"; at most {at_most}: {'met' if middle <= at_most else 'MISSED'}"
    if at_least is not None:
        return f"; at least {at_least}: {'met' if middle >= at_least else 'MISSED'}"
    return ""


def report(what, values, unit, **target):
    print(f"{what:<52} {spread(values)} {unit}{verdict(values, **target)}", flush=True)


def report_ratio(what, above, below, unit, **target):
    ratios = [a / b for a, b in zip(above, below, strict=True)]
    figures = " / ".join(number(statistics.median(values)) for values in (above, below))
    line = f"{figures} {unit} = {spread(ratios)} times{verdict(ratios, **target)}"
    print(f"{what:<52} {line}", flush=True)
