"""A user of the Python package that obeys one line at a time, as worker.cc does."""

import asyncio
import os
import signal
import sys
import threading
import time
import typing
import warnings

import gpuadmit
from gpuadmit._values import EndReason, Reason

NUMBERS = {"priority", "gpu_count", "pid", "processes", "streams"}
FLAGS = {"lease_only", "pack", "gate", "preemptible"}


class Worker:
    def __init__(self, patience):
        self.client = gpuadmit.Client(restart_patience=patience)
        self.grant = None
        self.reservations = []

    def obey(self, line):
        command, *words = line.split()
        try:
            return getattr(self, command)(*words) or "ok"
        except KeyboardInterrupt:
            return "Cancelled"
        except gpuadmit.Error as error:
            text = f"{type(error).__name__} {error}".replace("\n", "|")
            if isinstance(error, gpuadmit.Refused):
                text += f"|reason={typing.get_args(Reason).index(error.reason) + 1}"
                text += " can_wait" if error.waiting_can_help else " cannot_wait"
                text += "".join(f" available={one.available_bytes}" for one in error.devices)
            return text

    def acquire(self, size, *pairs):
        options = dict(pair.split("=") for pair in pairs)
        options |= {key: int(options[key]) for key in NUMBERS & options.keys()}
        options |= dict.fromkeys(FLAGS & options.keys(), True)
        self.grant = grant = self.client.acquire(size, **options)
        seats = [f"{d.uuid}/{d.device_ordinal}/{d.lane}/{d.visible_bytes}" for d in grant.devices]
        return " ".join(["ok", grant.id, str(grant.bytes), *seats])

    def status(self):
        return f"ok {self.client.status()[0].available_bytes}"

    def drop(self):
        with self.grant:
            self.grant = None

    def release(self):
        self.grant.release()

    def resize(self, size, wait=None):
        self.grant.resize(size, wait=wait)

    def idle(self, keep, can_stop=False):
        self.grant.set_idle(keep, can_stop=bool(can_stop), worth=2.5)

    def busy(self):
        self.grant.set_busy()

    def recall(self):
        return f"ok {self.grant.recall.keep_bytes}" if self.grant.recall else "none"

    def listen(self, obeying=False):
        def tell(recall):
            keep, minutes = recall.keep_bytes, round((recall.deadline - time.monotonic()) / 60)
            done = f"; {self.obey(f'resize {keep}' if keep else 'release')}" if obeying else ""
            kind = "preempts" if recall.preempts else "asks"
            os.write(2, f"recalled {keep} {recall.waiter.name} {kind} {minutes}{done}\n".encode())

        self.grant.on_recalled(tell)

    def bytes(self):
        return f"ok {self.grant.bytes}"

    def ready(self):
        self.grant.mark_ready()

    def watch(self, releasing=False):
        def tell(why):
            done = f"; {self.obey('release')}" if releasing else ""
            os.write(
                2, f"revoked {typing.get_args(EndReason).index(why.reason)} {why}{done}\n".encode()
            )

        self.grant.on_revoked(tell)

    def reserve(self, size):
        self.reservations.append(self.grant.try_reserve(size))
        return "ok" if self.reservations[-1] else "none"

    def unreserve(self):
        self.reservations.clear()

    def hammer(self):
        held, counts = [], set()

        def reserve():
            for turn in range(1, 5001):
                if reservation := self.grant.try_reserve(self.grant.bytes // 3):
                    with reservation:
                        held.append(None)
                        counts.add(len(held))
                        if turn % 50 == 0:
                            time.sleep(0.0001)
                        held.pop()

        sys.setswitchinterval(1e-6)
        threads = [threading.Thread(target=reserve) for _ in range(8)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        return f"ok {max(counts)}"

    def race(self, rounds):
        async def cancelled_after(seconds):
            task = asyncio.create_task(gpuadmit.aio.acquire("1GiB", wait="forever"))
            await asyncio.sleep(0)
            time.sleep(seconds)
            task.cancel()
            try:
                await (await task).release()
            except asyncio.CancelledError:
                return 1
            return 0

        async def count():
            return sum([await cancelled_after(turn % 50 * 1e-4) for turn in range(int(rounds))])

        return f"ok {asyncio.run(count())}"

    def fork(self, *words):
        # Python warns of every fork in a process that has threads.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            child = os.fork()
        if child == 0:
            print(self.obey(" ".join(words)), flush=True)
            if self.grant:
                self.drop()
            sys.exit(0)
        return f"exited {os.waitpid(child, 0)[1]}"


if __name__ == "__main__":
    # A test run in the background inherits SIGINT ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    worker = Worker(sys.argv[1])
    for line in sys.stdin:
        print(worker.obey(line), flush=True)
