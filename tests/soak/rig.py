"""The host that a soak runs on, its timetable, and the threads that act on it."""

import contextlib
import os
import random
import threading
import time
import traceback

import grpc

from harness import ROOT, Api, Host
from harness.served import Served, toml
from soak import evidence

SAMPLE_INTERVAL_S = 0.2
# Shares of the run. A new process would hide a leak, so kills stop early. So do resets, a little
# later, because each brings a new probe.
KILLS_UNTIL, RESETS_UNTIL = 0.3, 0.65
PAIRS_PER_S = 100
# What takes longer than this is stuck, however busy the machine is.
STUCK_S = 90
# The daemon's defaults for `events` and `request_ids_per_user`.
MOST_EVENTS, MOST_REQUEST_IDS = 50_000, 10_000


class Rig:
    def __init__(self, seconds, seed):
        self.seconds, self.seed, self.began = seconds, seed, None
        self.host = Host()
        self.served = Served(self.host)
        self.api = Api(self.host.socket)
        self.evidence_file = self.host.write("evidence.log", "")
        os.environ[evidence.VARIABLE] = self.host.env[evidence.VARIABLE] = str(self.evidence_file)
        self.host.env["PYTHONPATH"] = f"{ROOT}/tests:{ROOT}/tests/harness"
        # Set in this order: no new work, no work at all, and no more use in trying.
        self.winding_down, self.quiet, self.over = (threading.Event() for _ in range(3))
        # Held while the daemon is restarted, and by whoever cannot have that happen.
        self.daemon_stays = threading.Lock()
        self.gpus = []
        # Nothing levels off before it is full, so a short run lowers the bounds to fill as early.
        pairs = max(1000, int(PAIRS_PER_S * seconds * KILLS_UNTIL / 2))
        self.most_events = min(MOST_EVENTS, 2 * pairs)
        self.most_request_ids = min(MOST_REQUEST_IDS, pairs)

    def write_config(self, **queue):
        """In one step, since a daemon may be starting."""
        tables = {
            "daemon": {"sample_interval": f"{SAMPLE_INTERVAL_S * 1000:.0f}ms"},
            "limits": {"events": self.most_events, "request_ids_per_user": self.most_request_ids},
            "queue": queue,
        }
        text = "".join(f"[{name}]\n{toml(keys)}" for name, keys in tables.items())
        self.host.write("config.new", text).replace(self.host.config)

    def start_daemon(self):
        self.write_config()
        self.host.start("8xh100")
        self.gpus = [device.uuid for device in self.call("GetStatus").devices]

    def call(self, method, **fields):
        """Repeats the call while the daemon is away."""
        deadline = time.monotonic() + STUCK_S
        while True:
            try:
                return getattr(self.api, method)(**fields)
            except grpc.RpcError as error:
                is_away = error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)
                if not is_away or time.monotonic() > deadline or self.over.wait(0.05):
                    raise

    def progress(self):
        return (time.monotonic() - self.began) / self.seconds

    def goes_on(self, pause=0):
        return not self.winding_down.wait(pause)

    def pause(self, seconds):
        """That long in a run of two minutes or more. A shorter one must fit everything in too."""
        return seconds * min(1, self.seconds / 120)

    def act(self, actor, *lane):
        """Runs `actor(rig, dice, *lane)` on a thread. An exception fails and ends the soak."""
        name = " ".join(map(str, (actor.__name__, *lane)))

        def run():
            with self.guarded(name):
                actor(self, random.Random(f"{self.seed} {name}"), *lane)

        thread = threading.Thread(target=run, name=name, daemon=True)
        thread.start()
        return thread

    @contextlib.contextmanager
    def guarded(self, name):
        try:
            yield
        except Exception:
            if not self.over.is_set():
                evidence.note("broke down", name=name, why=traceback.format_exc()[-2000:])
            self.winding_down.set()

    def close(self):
        """Ends whatever still runs."""
        self.over.set()
        self.winding_down.set()
        with self.daemon_stays, contextlib.redirect_stdout(None):
            self.host.daemon = None
            self.host.close()
