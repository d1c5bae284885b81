"""Cgroups below the test's own, so that the limits on that one still hold."""

import contextlib
import os
import uuid
from pathlib import Path

import pytest

from harness.processes import eventually

ROOT = Path("/sys/fs/cgroup")


def hierarchies():
    """Each one's mount, with the test's own cgroup there. That of v2 has the key ""."""
    found = {}
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        is_only = (ROOT / "cgroup.controllers").exists()
        mount = ROOT if is_only else ROOT / (controllers.removeprefix("name=") or "unified")
        if mount.is_dir() and not (is_only and controllers):
            found[controllers] = (mount, path.rstrip("/"))
    return found


class Cgroup:
    """It is not made until `make`."""

    def __init__(self, mount, path):
        self.mount, self.path = mount, path
        self.folder = Path(f"{mount}{path}")

    @classmethod
    def unique(cls, hierarchy):
        mount, own = hierarchies().get(hierarchy, (None, None))
        if mount is None or not os.access(f"{mount}{own}", os.W_OK):
            pytest.skip(f"this user can make no cgroup in the hierarchy {hierarchy or 'v2'}")
        return cls(mount, f"{own}/gpuadmit-{uuid.uuid4().hex[:8]}")

    def __truediv__(self, name):
        return Cgroup(self.mount, f"{self.path}/{name}")

    def make(self):
        self.folder.mkdir(parents=True)
        return self

    def add(self, process):
        (self.folder / "cgroup.procs").write_text(str(process.pid))
        return process

    @property
    def prefix(self):
        """Starts a command in it."""
        return ["sh", "-c", 'echo $$ >"$0/cgroup.procs" && exec "$@"', self.folder]

    def remove(self):
        """With those below it, once their processes have gone."""

        def is_gone():
            for folder, _, _ in os.walk(self.folder, topdown=False):
                with contextlib.suppress(OSError):
                    os.rmdir(folder)
            return not self.folder.exists()

        eventually(is_gone)
