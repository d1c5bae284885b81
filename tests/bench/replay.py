"""Replays one seeded mix of jobs on the simulated H100, under several ways of sharing it."""

import contextlib
import ctypes
import os
import random
import statistics
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial

from harness import BUILD, GiB, MiB
from harness.limit import LINKED, enforced

SEED = 1
SPEED_UP = 100  # simulated seconds in a real one
CONTEXT = 527 * MiB
LOADING_STEPS = 4
POLL_S = 5


@dataclass
class Job:
    arrives_s: float
    size: int
    loads_s: float
    runs_s: float
    is_stranger: bool  # asks nobody, under any policy
    crashes: bool  # while it loads
    is_greedy: bool = False  # tries to take twice its size


def make_jobs(count):
    chance, jobs, clock = random.Random(SEED), [], 0.0
    while sum(not job.is_stranger for job in jobs) < count:
        clock += chance.expovariate(1 / 70)
        for _ in range(chance.choice([1, 1, 1, 2, 3, 6])):
            is_stranger = chance.random() < 0.04
            size = int(2 * GiB * (4 if is_stranger else 30) ** chance.random())
            loads_s, runs_s = 2 + size / GiB / 4, chance.uniform(5, 40)
            crashes = chance.random() < 0.05
            jobs.append(Job(clock + chance.random(), size, loads_s, runs_s, is_stranger, crashes))
    return sorted(jobs, key=lambda job: job.arrives_s)


def sleep(simulated_s):
    time.sleep(max(0, simulated_s) / SPEED_UP)


class Gauge:
    """Reads NVML's memory figures, as nvidia-smi does."""

    def __init__(self, host):
        os.environ["GPUADMIT_SIM_DIR"] = f"{host.socket}.sim"
        self.nvml = ctypes.CDLL(BUILD / "lib/gpuadmit/sim/libnvidia-ml.so.1")
        self.device = ctypes.c_void_p()
        assert self.nvml.nvmlInit_v2() == 0
        assert self.nvml.nvmlDeviceGetHandleByIndex_v2(0, ctypes.byref(self.device)) == 0

    def free(self):
        total_free_used = (ctypes.c_ulonglong * 3)()
        assert self.nvml.nvmlDeviceGetMemoryInfo(self.device, total_free_used) == 0
        return total_free_used[1]


class Replay:
    def __init__(self, host):
        self.host, self.gauge = host, Gauge(host)
        self.api = host.api
        self.turns = ThreadPoolExecutor(1)
        self.idle_free = self.gauge.free()

    @contextlib.contextmanager
    def ask_gpuadmit(self, job, process):
        answer = self.api.Acquire(bytes=job.size, pid=process.pid, wait_ms=600_000, timeout=600)
        assert answer.HasField("grant"), answer
        yield

    @contextlib.contextmanager
    def look_at_free_memory(self, job, _process):
        while self.gauge.free() < job.size + CONTEXT:
            sleep(POLL_S)
        yield

    @contextlib.contextmanager
    def take_turns(self, _job, _process):
        began, ended = threading.Event(), threading.Event()
        self.turns.submit(lambda: (began.set(), ended.wait()))
        began.wait()
        yield
        ended.set()

    def perform(self, job, policy):
        """Returns how long the job waited, and whether it got all its memory."""
        process = self.host.spawn(
            "sh", "-c", "read go; exec gpuadmit-sim use 0 0", stderr=subprocess.DEVNULL
        )
        arrived = time.monotonic()
        with contextlib.nullcontext() if job.is_stranger else policy(job, process):
            waited = (time.monotonic() - arrived) * SPEED_UP
            fits = process.ask("go").startswith("ok")
            for step in range(1, (LOADING_STEPS // 2 if job.crashes else LOADING_STEPS) + 1):
                if fits:
                    sleep(job.loads_s / LOADING_STEPS)
                    fits = process.ask(CONTEXT + job.size * step // LOADING_STEPS) == "ok"
            sleep(job.runs_s if fits and not job.crashes else 0)
            self.host.end(process)
        return waited, fits

    def perform_under_run(self, job, words):
        """The same for a CUDA program that `gpuadmit run` starts."""
        if job.is_stranger:
            return self.perform(job, None)
        arrived = time.monotonic()
        command = enforced(LINKED, "steps", mem=job.size, words=words)
        process = self.host.spawn(*command, stderr=subprocess.DEVNULL)
        process.line(timeout=600)
        waited = (time.monotonic() - arrived) * SPEED_UP
        steps, fits = LOADING_STEPS // 2 if job.crashes else LOADING_STEPS, True
        for _ in range(steps):
            if fits:
                sleep(job.loads_s / LOADING_STEPS)
                fits = process.ask(job.size * (1 + job.is_greedy) // LOADING_STEPS) == "ok"
        sleep(job.runs_s if fits and not job.crashes else 0)
        self.host.end(process)
        return waited, fits

    def play(self, jobs, perform):
        began, running, used = time.monotonic(), [], []
        with ThreadPoolExecutor(len(jobs)) as pool:
            while len(running) < len(jobs) or not all(future.done() for future in running):
                clock = (time.monotonic() - began) * SPEED_UP
                while len(running) < len(jobs) and jobs[len(running)].arrives_s <= clock:
                    running.append(pool.submit(perform, jobs[len(running)]))
                used.append(self.idle_free - self.gauge.free())
                sleep(0.5)
        pairs = zip(jobs, running, strict=True)
        outcomes = [
            future.result() for job, future in pairs if not (job.is_stranger or job.is_greedy)
        ]
        waits = [waited for waited, _ in outcomes]
        return (
            f"{sum(not fits for _, fits in outcomes)} of {len(outcomes)} failed to allocate; "
            f"{statistics.mean(used) / GiB:.1f} GiB in use on average; waits: "
            f"median {statistics.median(waits):.0f} s, mean {statistics.mean(waits):.0f} s, "
            f"longest {max(waits):.0f} s; done after {clock / 60:.0f} min"
        )


def compare_policies(host, scale):
    replay = Replay(host.start("h100", interval=f"{1000 // SPEED_UP}ms"))
    jobs = make_jobs(scale.of(500))
    strangers = sum(job.is_stranger for job in jobs)
    print(f"Simulated replay, seed {SEED}, with {strangers} strangers, at {SPEED_UP} times life:")
    for name, policy in (
        ("gpuadmit", replay.ask_gpuadmit),
        ("start when enough is free", replay.look_at_free_memory),
        ("one job per GPU", replay.take_turns),
    ):
        print(f"  {name}: {replay.play(jobs, partial(replay.perform, policy=policy))}", flush=True)
    compare_enforcement(replay, jobs)


def compare_enforcement(replay, jobs):
    for place in [place for place, job in enumerate(jobs) if not job.is_stranger][4::10]:
        jobs[place] = replace(jobs[place], is_greedy=True)
    greedy = sum(job.is_greedy for job in jobs)
    print(f"The same mix, in which {greedy} jobs try to take twice their grants. Of the others:")
    for name, words in (("with --enforce", ["--enforce"]), ("without", [])):
        outcome = replay.play(jobs, partial(replay.perform_under_run, words=words))
        print(f"  {name}: {outcome}", flush=True)
