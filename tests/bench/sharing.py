"""A host of 200 users: what fair share costs and whom it serves, and reports of usage."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from servers import measure
from table import interleave, report, report_ratio, verdict

from harness import MiB

USERS = 200
HOURS_IN_A_YEAR = 365 * 24
HOUR_MS = 3_600_000
DECISIONS = {
    "at_once": "a grant at once",
    "arrival": "a waiter's arrival",
    "from_queue": "a grant from the queue",
}


def column(rounds, key):
    return [figures[key] for figures in rounds]


def decisions(scale):
    for waiters, rounds in ((0, 20_000), (scale.of(1000), 500)):
        timers = {
            order: partial(measure, "sharing", order, waiters, scale.of(rounds))
            for order in ("fair", "plain")
        }
        results = interleave(scale.of(15), **timers)
        for key, what in DECISIONS.items():
            if key in results["fair"][0]:
                fair, plain = (column(results[order], key) for order in timers)
                title = f"Fair share / none, {waiters:,} wait: {what}"
                report_ratio(title, fair, plain, "µs", at_most=1.5)


def backlog():
    fair, plain = (measure("backlog", order)["starts"] for order in ("fair", "plain"))
    print(
        f"5 jobs behind another user's 500 are among the next {fair:.0f} to start, "
        f"and without fair share {plain:.0f}{verdict([fair], at_most=10)}"
    )


def reports(host, scale):
    hours = scale.of(HOURS_IN_A_YEAR)
    host.start("8xh100", interval="1s").stop()
    for old in host.state.glob("usage.db*"):
        old.unlink()
    end_ms = int(measure("usage", host.state, hours)["end_unix_ms"])
    size = sum(file.stat().st_size for file in host.state.glob("usage.db*"))
    report(f"usage.db with {hours:,} hours of {USERS} users", [size / MiB], "MiB")
    api = host.start().api

    def time_report(length):
        since = end_ms - length * HOUR_MS
        began = time.perf_counter()
        answer = api.GetUsage(since_unix_ms=since)
        elapsed = (time.perf_counter() - began) * 1000
        assert len(answer.usage) >= USERS
        assert answer.since_unix_ms == since
        return elapsed

    whole, tenth = partial(time_report, hours), partial(time_report, hours // 10)
    results = interleave(scale.of(15), whole=whole, tenth=tenth)
    what = "A report over all of it / over a tenth"
    report_ratio(what, results["whole"], results["tenth"], "ms", at_most=12)

    calls = partial(measure, "calls", "gpuadmit", host.socket, 1, scale.of(3000))

    def during_reports():
        over = threading.Event()

        def keep_reporting():
            while not over.is_set():
                whole()

        with ThreadPoolExecutor() as pool:
            reporting = pool.submit(keep_reporting)
            try:
                return calls()
            finally:
                over.set()
                reporting.result()

    results = interleave(scale.of(15), during=during_reports, without=calls)
    for figure in ("median", "p99", "longest"):
        during, without = (column(rounds, f"acquire_{figure}") for rounds in results.values())
        report_ratio(f"Acquire {figure} during reports / without", during, without, "µs")


def costs(host, scale):
    decisions(scale)
    backlog()
    reports(host, scale)
