"""A machine within this one, for servers that take over the one that they run on.

It has its own processes, mounts and cgroups, and a network with only loopback. Nothing in it can
change the host's sysctls, and closing it ends all that it started.
"""

import contextlib
import os
import shlex
import signal
from pathlib import Path

import pytest

from harness.cgroups import Cgroup, hierarchies
from harness.host import Host
from harness.namespaces import unshare
from harness.processes import Process, children_of

SPACES = ["--pid", "--mount", "--net", "--uts", "--ipc", "--cgroup"]


class Inside(Process):
    """Its signals go to the command, and not to the `nsenter` that waits for it."""

    def send_signal(self, number):
        if self.poll() is None:
            for child in children_of(self.pid):
                os.kill(child, number)
            # It stops when its child does.
            if number == signal.SIGCONT:
                os.kill(self.pid, number)


class Sandbox:
    def __init__(self):
        if os.geteuid():
            pytest.skip("a kubelet needs root")
        self._exits = contextlib.ExitStack()
        self._outside = self._exits.enter_context(contextlib.closing(Host()))
        self.folder = self._outside.folder
        try:
            self._start()
        except BaseException:
            self.close()
            raise

    def _start(self):
        joining, mounts = [], ["umount -R /sys/fs/cgroup", "mount -t tmpfs none /sys/fs/cgroup"]
        for controllers, (mount, _) in hierarchies().items():
            cgroup = Cgroup.unique(controllers).make()
            self._exits.callback(cgroup.remove)
            for name in ("cpuset.cpus", "cpuset.mems") if "cpuset" in controllers else ():
                (cgroup.folder / name).write_text((cgroup.folder.parent / name).read_text())
            joining.append(f"echo $$ >{shlex.quote(str(cgroup.folder))}/cgroup.procs")
            named = "none," if controllers.startswith("name=") else ""
            kind = f"cgroup -o {named}{controllers}" if controllers else "cgroup2"
            mounts += [f"mkdir -p {mount}", f"mount -t {kind} none {mount}"]
        join = ["sh", "-ec", "\n".join([*joining, 'exec "$@"']), "sh"]
        steps = ["busybox ip link set lo up", *mounts, "mount -t tmpfs none /run"]
        steps += ["mount -o bind,ro /proc/sys /proc/sys", "echo up"]
        # A shell that waits also reaps the orphans.
        steps += ["while :; do sleep 1000 & wait; done"]
        spaces = unshare(*SPACES, "--fork", "--kill-child", "--mount-proc")
        keeper = self._outside.spawn(*join, *spaces, "sh", "-ec", "\n".join(steps))
        assert keeper.line() == "up"
        (first,) = children_of(keeper.pid)
        self._exits.callback(keeper.wait)
        self._exits.callback(os.kill, first, signal.SIGKILL)
        self.root = Path(f"/proc/{first}/root")
        self.prefix = [*join, "nsenter", f"--target={first}", *SPACES]

    def close(self):
        self._exits.close()


class SandboxHost(Host):
    """A host whose processes all run in the sandbox. Their `pid` is not theirs there."""

    def __init__(self, sandbox):
        super().__init__()
        self.sandbox = sandbox

    def spawn(self, *command, env=None, **options):
        command = [*self.sandbox.prefix, *command]
        self._processes.append(Inside(command, env=self.env | (env or {}), **options))
        return self._processes[-1]

    def serve(self, name, *command, **options):
        """Starts a server whose output is added to NAME.log."""
        with (self.folder / f"{name}.log").open("ab") as log:
            return self.spawn(*command, stdout=log, stderr=log, **options)

    def log_of(self, name):
        return (self.folder / f"{name}.log").read_text(errors="replace")
