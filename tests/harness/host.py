"""One simulated host: its daemon, its state, and the processes on it."""

import contextlib
import json
import os
import re
import shutil
import tempfile
from pathlib import Path

from harness.api import Api
from harness.paths import BIN
from harness.processes import PATIENCE_S, Process, eventually


class Host:
    def __init__(self):
        # Short enough for a socket's path, and open to the other users that some tests become.
        self.folder = Path(tempfile.mkdtemp(prefix="gpuadmit-"))
        self.folder.chmod(0o755)
        self.socket = self.folder / "socket"
        self.state = self.folder / "state"
        self.config = self.write("config.toml", "")
        self.log_file = self.write("daemon.log", "")
        self.machine = "h100"
        self.env = os.environ | {"GPUADMIT_SOCKET": str(self.socket)}
        self.env["PATH"] = f"{BIN}:{self.env['PATH']}"
        self.env.pop("CUDA_VISIBLE_DEVICES", None)
        self.env.pop("GRPC_ENABLE_FORK_SUPPORT", None)
        self.daemon = None
        self._api = None
        self._processes = []

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    def configure(self, machine=None, config=None, interval="100ms"):
        """`machine` is a shipped machine's name or a file's text. `config` follows [daemon]."""
        if machine:
            self.machine = self.write("machine.toml", machine) if "\n" in machine else machine
        if config is not None:
            self.config.write_text(f'[daemon]\nsample_interval = "{interval}"\n{config}')
        return self

    def daemon_command(self, *words):
        places = ["--config", self.config, "--socket", self.socket, "--state-dir", self.state]
        simulate = ["--simulate", self.machine] if self.machine else []
        return ["gpuadmitd", *places, *simulate, *words]

    def start(self, machine=None, config=None, *, interval="200ms", prefix=(), **options):
        """Starts the daemon, by default as it was last started, and waits until it serves."""
        if config is None and not self.config.read_bytes():
            config = ""
        self.configure(machine, config, interval)
        starts = self.log().count("ready on")
        with self.log_file.open("ab") as log:
            command = [*prefix, *self.daemon_command()]
            self.daemon = self.spawn(*command, stdout=log, stderr=log, **options)
        eventually(lambda: self.log().count("ready on") > starts or self.daemon.poll() is not None)
        assert self.daemon.poll() is None, self.log()
        self._disconnect()
        return self

    def stop(self):
        self.daemon.terminate()
        assert self.await_exit() == 0, self.log()

    def await_exit(self):
        """The exit status of a daemon that is about to end."""
        daemon, self.daemon = self.daemon, None
        return daemon.wait(PATIENCE_S)

    def await_serving(self, *words):
        """For a daemon that `start` did not start, or that turns callers away for now."""
        eventually(lambda: self.cli("status", *words, status=None).returncode == 0)

    def crash(self):
        daemon, self.daemon = self.daemon, None
        assert daemon.poll() is None, self.log()
        daemon.die()

    def restart(self):
        self.crash()
        return self.start()

    @contextlib.contextmanager
    def dead_disk(self):
        """Blocks the daemon's next write of a generation, as opening a FIFO blocks."""
        draft = self.state / "generations.new"
        os.mkfifo(draft)
        try:
            yield
        finally:
            with open(os.open(draft, os.O_RDONLY | os.O_NONBLOCK), "rb"):
                draft.unlink()

    def probes(self):
        """The pids of the daemon's children."""
        lists = Path(f"/proc/{self.daemon.pid}/task").glob("*/children")
        return [int(pid) for children in lists for pid in children.read_text().split()]

    def log(self):
        return self.log_file.read_text(errors="replace")

    def close(self):
        """Fails if the daemon has died or does not stop cleanly."""
        try:
            self._disconnect()
            if self.daemon:
                self.stop()
            assert not re.search("Sanitizer|runtime error", self.log())
        finally:
            for process in self._processes:
                process.end()
            print(self.log()[-8000:])
            shutil.rmtree(self.folder, ignore_errors=True)

    @property
    def api(self):
        """A connection of the test's own process."""
        self._api = self._api or Api(self.socket)
        return self._api

    def _disconnect(self):
        if self._api:
            self._api.close()
        self._api = None

    def spawn(self, *command, env=None, **options):
        """Starts a process that ends with the test. The programs are on its PATH."""
        self._processes.append(Process(command, env=self.env | (env or {}), **options))
        return self._processes[-1]

    def end(self, process):
        process.end()
        self._processes.remove(process)

    def run(self, *command, status=0, **options):
        """Runs a command to its end. With status=None any exit status will do."""
        process = self.spawn(*command, **options)
        done = process.finish()
        self._processes.remove(process)
        assert status in (None, done.returncode), done
        return done

    def cli(self, *words, **options):
        return self.run("gpuadmit", *words, **options)

    def json(self, command, *words, **options):
        return json.loads(self.cli(command, "--json", *words, **options).stdout)

    def sim(self, *words, **options):
        return self.run("gpuadmit-sim", *words, **options)

    def idler(self, **options):
        """A process that does nothing, to hold a grant."""
        return self.spawn("sleep", "infinity", **options)

    def gpu_process(self, size, gpu=0, listing="compute", **options):
        """A process that uses `size` of a GPU, context included. `ask(size)` changes that."""
        process = self.spawn("gpuadmit-sim", "use", gpu, size, listing, **options)
        assert process.line().startswith("ok")
        return process

    def grant(self, size, *words, holder=None, **options):
        """Takes a grant for `holder`, by default a new idle process."""
        pid = (holder or self.idler()).pid
        return self.json("acquire", "--mem", size, "--pid", pid, *words, **options)["grant"]

    def refusal(self, size, *words, holder=None, status=3, **options):
        pid = (holder or self.idler()).pid
        words = ("--mem", size, "--pid", pid, *words)
        return self.json("acquire", *words, status=status, **options)["refusal"]

    def waiter(self, size, *words, holder=None):
        """An `acquire --json` that has joined the queue."""
        pid = (holder or self.idler()).pid
        words = ("--json", "--mem", size, "--pid", pid, "--wait", "forever", *words)
        process = self.spawn("gpuadmit", "acquire", *words)
        eventually(lambda: any(waiter.get("pid") == pid for waiter in self.waiters()))
        return process

    def devices(self):
        return self.json("status")["devices"]

    def device(self, ordinal=0):
        return self.devices()[ordinal]

    def await_device(self, ordinal=0, **expected):
        """Waits until the device's status has these values, and returns it."""
        last = {}

        def matches():
            last.update(self.device(ordinal))
            return all(last[key] == value for key, value in expected.items())

        try:
            eventually(matches)
        except AssertionError as error:
            raise AssertionError(f"expected {expected} of {last}") from error
        return last

    def records(self, *words):
        return self.json("records", *words)["records"]

    def grants(self):
        return self.json("grants")["grants"]

    def grant_ids(self):
        return [grant["id"] for grant in self.grants()]

    def gates(self):
        return [grant["gate"] for grant in self.grants()]

    def ending_of(self, grant):
        refusal = self.json("renew", grant["id"], status=1)["refusal"]
        assert refusal["reason"] == "GRANT_ENDED"
        return refusal["ending"]

    def findings(self, check, *words, level="WARNING", **options):
        """What `doctor` says under this check and level, each with its advice."""
        found = self.json("doctor", *words, **options)["findings"]
        assert all(one["advice"] for one in found if one["level"] != "OK")
        chosen = [one for one in found if (one["check"], one["level"]) == (check, level)]
        return [f"{one['message']} {one['advice']}" for one in chosen]

    def waiters(self):
        return self.json("grants")["waiters"]

    def events(self, kind=None):
        return [event for event in self.json("events")["events"] if kind in (None, event["kind"])]
