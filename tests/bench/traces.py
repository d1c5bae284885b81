"""Job traces played through the ledger, on their own clock.

A file has the columns of `openb_pod_list_default.csv` in cluster-trace-gpu-v2023 of the Alibaba
Cluster Trace Program (Weng et al., ATC 2023).
"""

import csv
import random
from pathlib import Path

from servers import measure

NUMBERS = {"num_gpu": 8, "gpu_milli": 1000, "creation_time": 10**9, "deletion_time": 10**9}
PRIORITIES = {"be": -1, "ls": 0, "burstable": 0, "guaranteed": 0}
HOUR = 3600
POLICIES = {
    "default": "hold default",
    "forever": "hold forever",
    "preemptible": "best effort preemptible",
}


def job_of(row):
    """Arrival and length in seconds, GPUs, thousandths of each, and priority."""
    for column, most in NUMBERS.items():
        if not row[column].strip().isdecimal() or int(row[column]) > most:
            raise ValueError(f"{column}: {row[column]!r} is not a whole number from 0 to {most}")
    gpus, share, start, end = (int(row[column]) for column in NUMBERS)
    if end < start:
        raise ValueError("deletion_time is before creation_time")
    if (priority := PRIORITIES.get(row["qos"].strip().lower())) is None:
        raise ValueError(f"qos: {row['qos']!r} is not BE, LS, Burstable or Guaranteed")
    return start, end - start, gpus, share, priority


def read_rows(path, columns, parse):
    def checked(row):
        for column in columns:
            if row.get(column) is None:
                raise ValueError(f"has no {column}; columns need a header, and commas between them")
        return row

    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        rows = csv.DictReader(file, skipinitialspace=True)
        try:
            rows.fieldnames = [name.strip().lower() for name in rows.fieldnames or ()]
            return [parse(checked(row)) for row in rows if any(row.values())]
        except (ValueError, csv.Error) as error:
            raise ValueError(f"{path}:{rows.line_num}: {error}") from None


def read_jobs(path):
    """The jobs that use a GPU, in the order of their arrival."""
    jobs = read_rows(path, (*NUMBERS, "qos"), job_of)
    if not (jobs := sorted((job for job in jobs if job[2] > 0), key=lambda job: job[0])):
        raise ValueError(f"{path}: has no job that uses a GPU")
    return jobs


def generated_jobs():
    """A month of short jobs, beside a few servers and a few jobs for the whole host."""
    pick, jobs, start = random.Random(1), [], 0
    for number in range(600):
        start += round(pick.expovariate(1 / HOUR))
        length = 300 * HOUR if number % 200 == 0 else round(pick.lognormvariate(7, 1.5))
        shape = (8, 1000) if number % 150 == 50 else (1, pick.choice([250, 500, 1000, 1000]))
        jobs.append((start, length, *shape, -pick.choice([0, 0, 1])))
    return jobs


def replay(traces):
    for name, jobs in (traces or {"A generated mix": generated_jobs()}).items():
        lines = "".join(
            f"{start * 1000} {length * 1000} {gpus} {share} {priority}\n"
            for start, length, gpus, share, priority in jobs
        )
        results = {policy: measure("jobs", policy, lines=lines) for policy in POLICIES}
        most = {"preemptible": results["default"]["mean"]}
        if traces:  # the generated mix is far busier than those for which the 2 h were set
            most["default"] = 2
        for policy, got in results.items():
            line = (
                f"{f'{name}, {POLICIES[policy]}':<52} "
                f"{got['served']:.0f} of {got['jobs']:.0f} served; {got['waited']:.0f}% waited, "
                f"longest {got['longest']:.0f} h, mean {got['mean']:.2f} h"
            )
            if policy in most:
                met = got["mean"] <= most[policy] and got["served"] == got["jobs"]
                line += f"; at most {most[policy]:.2f} h: {'met' if met else 'MISSED'}"
            if policy == "preemptible":
                line += (
                    f"; {got['preempted']:.0f} preemptions lost {got['lost']:.0f} GPU-hours, "
                    f"beside {got['best_effort']:.0f} of best-effort work"
                )
            print(line)
