"""Finds the cause of each failure in the evidence. Each function gives None where there is none."""

import math
import signal

from soak.rig import SAMPLE_INTERVAL_S

# A grant may rest on a sample of this age (docs/accounting.md).
OLDEST_SAMPLE_S = 5 * SAMPLE_INTERVAL_S
# After failed starts, `serve` answers 502 for at most this long (docs/serve.md).
LONGEST_BACK_OFF_S = 60
CUDA_OUT_OF_MEMORY = 2
NO_MEMORY_STATUS, RECALLED_STATUS, RUN_FAILED_STATUS = 3, 75, 125
# A `run` waits out a restart once it has connected, which it has done within this time.
CONNECTING_S = 2


class Blame:
    def __init__(self, evidence):
        self.evidence = evidence
        self.grants = {one.grant: one for one in evidence["granted"]}
        self.ends = {one.grant: one.time for one in evidence["ended"]}
        self.takers = {one.id: one.grant for one in evidence["request taken"]}
        self.promises = list(evidence["granted"])
        sizes = {one.grant: one.bytes for one in evidence["granted"]}
        for one in evidence["resized"]:
            if one.bytes > sizes.get(one.grant, 0):
                self.promises.append(one)
            sizes[one.grant] = one.bytes

    def of_allocation(self, failure):
        """Each grant or growth promises that all the grants on its GPU fit beside the strangers.

        So only strangers that the latest one could not have seen count, and only if the whole of
        the job's grant would have fitted without them. A fault frees memory, and explains nothing.
        """
        promised = [
            one.time
            for one in self.promises
            if failure.gpu in one.gpus and one.time <= failure.began
        ]
        if not promised or failure.status != CUDA_OUT_OF_MEMORY:
            return None
        unforeseen = sum(
            one.bytes
            for one in self.evidence["stranger left"]
            if one.gpu == failure.gpu
            and one.began <= failure.time
            and one.time >= failure.began
            and one.landed > max(promised) - OLDEST_SAMPLE_S
        )
        return "a stranger" if 0 < failure.lacks <= unforeseen else None

    def faults_of(self, grant):
        """Those that hit one of its GPUs while it lived."""
        return [
            fault
            for fault in self.evidence["fault"]
            if fault.gpu in grant.gpus
            and grant.time <= fault.noticed
            and fault.began <= self.ends.get(grant.grant, math.inf)
        ]

    def grants_of(self, name):
        return [one for one in self.grants.values() if one.name == name]

    def is_cut_by_fault(self, request, grants):
        return any(
            request.sent <= fault.time and fault.began <= request.time
            for grant in grants
            for fault in self.faults_of(grant)
        )

    def follows_failed_start(self, request):
        """One that a stranger caused, with no good start between it and the request."""
        starts = [one.time for one in self.evidence["engine started"] if one.name == request.name]
        since = max([request.sent - LONGEST_BACK_OFF_S, *(t for t in starts if t < request.sent)])
        return any(
            one.name == request.name
            and since < one.time <= request.time
            and self.of_allocation(one)
            for one in self.evidence["allocation failed"]
        )

    def of_request(self, request):
        """A request that has reached an engine may be lost only with that engine's GPU."""
        if request.id in self.takers:
            grant = self.grants.get(self.takers[request.id])
            return "a fault" if grant and self.is_cut_by_fault(request, [grant]) else None
        if request.status != 502:
            return None
        if self.is_cut_by_fault(request, self.grants_of(request.name)):
            return "a fault"
        return "a stranger" if self.follows_failed_start(request) else None

    def of_job(self, job):
        grants = self.grants_of(job.name)
        if not grants:
            found_no_daemon = job.status == RUN_FAILED_STATUS and any(
                job.began <= one.began <= min(job.time, job.began + CONNECTING_S)
                for one in self.evidence["daemon killed"]
            )
            return "a start without a daemon" if found_no_daemon else None
        last = grants[-1]
        if job.status == NO_MEMORY_STATUS:
            failures = (
                one for one in self.evidence["allocation failed"] if one.grant == last.grant
            )
            return next(map(self.of_allocation, failures), None)
        if job.status == RECALLED_STATUS and not job.requeues:
            # It is not preemptible, so no waiter may recall it.
            asked = any(one.grant == last.grant for one in self.evidence["asked to stop"])
            return "the admin" if asked else None
        return "a fault" if job.status == -signal.SIGTERM and self.faults_of(last) else None
