"""Turns the evidence into a table of what happened, and a list of what is wrong."""

from collections import Counter, defaultdict

from soak import levels
from soak.blame import Blame

# In less time, nothing has warmed up.
LEAST_SECONDS_FOR_TRENDS = 120


def recalls_in_flight(evidence):
    """Those of a model that was answering a request."""
    spans = defaultdict(list)
    for one in evidence["request taken"]:
        spans[one.grant].append((one.time, one.time + one.seconds))
    return sum(
        any(begin < recall.time < end for begin, end in spans[recall.grant])
        for recall in evidence["recalled"]
    )


def happenings(evidence):
    """How often each thing happened. A soak in which one never did has not tested it."""

    def count(what, is_meant=lambda _: True):
        return sum(map(is_meant, evidence[what]))

    def finished(kind):
        return count("job ended", lambda one: one.name.startswith(kind) and one.status == 0)

    def recalls(kind, waiter):
        """Each grant once for each waiter, however often that recall is withdrawn and renewed."""
        meant = (one for one in evidence["recalled"] if one.name.startswith(kind))
        return len({(one.grant, one.waiter) for one in meant if one.waiter.startswith(waiter)})

    return {
        "plain requests answered": count("request answered", lambda one: not one.streamed),
        "streams answered": count("request answered", lambda one: one.streamed),
        "streams that the client left": count("client hung up"),
        "engines started": count("engine started"),
        "engines put to sleep": count("engine slept"),
        "engines woken": count("engine woke"),
        "models recalled for a model": recalls("model", "model"),
        "models recalled for an urgent job": recalls("model", "urgent"),
        "models recalled in mid-request": recalls_in_flight(evidence),
        "enforced jobs finished": finished("enforced"),
        "overruns stopped by the limit": count("held to its grant"),
        "preemptible jobs finished": finished("preemptible"),
        "jobs preempted by an urgent job": recalls("preemptible", "urgent"),
        "jobs restarted": count("requeued"),
        "urgent jobs finished": finished("urgent"),
        "tiny grants taken and released": sum(one.count for one in evidence["pairs"]),
        "strangers": count("stranger left"),
        "faults": count("fault"),
        "resets": count("reset"),
        "reloads of the daemon": count("daemon reloaded"),
        "reloads of serve": count("serve reloaded"),
        "SIGKILLs of the daemon": count("daemon killed", lambda one: one.signal == "SIGKILL"),
        "SIGTERMs of the daemon": count("daemon killed", lambda one: one.signal == "SIGTERM"),
    }


class Verdict:
    """`rows` is the table. `problems` has pairs of what is wrong and its details."""

    def __init__(self, evidence, seconds, most_request_ids):
        self.rows, self.problems = {}, []
        self.problems += [("broke down", f"{x.name}: {x.why}") for x in evidence["broke down"]]
        self.judge_happenings(evidence)
        self.judge_failures(evidence)
        self.judge_levels(evidence, seconds, most_request_ids)

    def judge_happenings(self, evidence):
        for what, count in happenings(evidence).items():
            self.rows[what] = f"{count:,}"
            if not count:
                self.problems.append(("never happened", what))

    def judge_failures(self, evidence):
        blame = Blame(evidence)
        failed_jobs = [one for one in evidence["job ended"] if one.status]
        for what, failures, cause_of in [
            ("failed allocations", evidence["allocation failed"], blame.of_allocation),
            ("failed requests", evidence["request failed"], blame.of_request),
            ("failed jobs", failed_jobs, blame.of_job),
            ("overruns past the limit", evidence["exceeded its grant"], lambda _: None),
        ]:
            causes = [cause_of(one) for one in failures]
            parts = [f"{n:,} by {cause}" for cause, n in Counter(causes).items() if cause]
            self.rows[what] = ", ".join([*sorted(parts), f"{causes.count(None)} unexplained"])
            pairs = zip(failures, causes, strict=True)
            self.problems += [(what, vars(one)) for one, cause in pairs if not cause]

    def judge_levels(self, evidence, seconds, most_request_ids):
        judged = list(levels.at_rest(evidence))
        if seconds >= LEAST_SECONDS_FOR_TRENDS:
            judged += levels.trends(evidence)
            doubts = levels.doubts(evidence, seconds, most_request_ids)
            self.problems += [("cannot be judged", doubt) for doubt in doubts]
        else:
            self.rows["trends"] = f"not judged in less than {LEAST_SECONDS_FOR_TRENDS} s"
        for level in sorted(judged, key=lambda one: one.what):
            self.rows[level.what] = str(level)
            if not level.holds():
                self.problems.append(("does not level off", level.what))
        log, most = levels.longest_log(evidence) / levels.MiB, levels.LONGEST_LOG / levels.MiB
        self.rows["state, longest log"] = f"{log:.2f} MiB (at most {most:g})"
        if log > most:
            self.problems.append(("does not level off", "state, longest log"))

    def __str__(self):
        lines = [f"{what:<36} {figure}" for what, figure in self.rows.items()]
        lines += [f"{what}: {details}" for what, details in self.problems[:30]]
        ending = f"FAILED: {len(self.problems)} problems." if self.problems else "PASSED."
        return "\n".join([*lines, ending])
