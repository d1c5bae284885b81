"""Programs under `gpuadmit run --enforce`, on the stand-in driver."""

import ast
import os
import sys
from pathlib import Path

import pytest

from harness.paths import BUILD, SANITIZED

LIBRARY = BUILD / "lib/gpuadmit/libgpuadmit-limit.so"
LINKED = BUILD / "tests/limit/linked"
PROGRAM = [sys.executable, "-IS", str(Path(__file__).with_name("cuda_program.py"))]
CONTEXT = 527 << 20
OUT_OF_MEMORY = "error 2"

needs_plain_build = pytest.mark.skipif(SANITIZED, reason="Python cannot load a sanitized stand-in")


def enforced(*command, mem="10GiB", words=("--enforce",)):
    return ["gpuadmit-sim", "exec", "gpuadmit", "run", "--mem", mem, *words, "--", *command]


class Cuda:
    """A running cuda_program.py. Call it with a line."""

    def __init__(self, process):
        self.process = process

    def __call__(self, line):
        return ast.literal_eval(self.process.ask(line))

    def free(self):
        return self("info()[0]")


class Job:
    """A grant whose first process is a cuda_program.py that has not used CUDA yet."""

    def __init__(self, host, *arguments, env=None, **options):
        self.host = host
        self.first = Cuda(host.spawn(*enforced(*PROGRAM, *arguments, **options), env=env))
        self.env = self.first("dict(os.environ)")
        self.id = self.env["GPUADMIT_GRANT_ID"]

    def join(self, *prefix, **env):
        """Another process with the grant's environment, on its first GPU."""
        cuda = Cuda(self.host.spawn(*prefix, *PROGRAM, env=self.env | env))
        assert cuda("use(0)") is None
        return cuda

    def counter_file(self):
        return Path(self.env["GPUADMIT_LIMIT"].split(",")[2])

    def keeper(self):
        return int(self.counter_file().parts[2])

    def grant(self):
        return next(grant for grant in self.host.grants() if grant["id"] == self.id)

    def really_allocated(self, place=0):
        """By the first process, as the daemon sees it."""
        return self.grant()["devices"][place]["used_bytes"] - CONTEXT

    def overwrite(self, data, offset=0):
        with self.counter_file().open("r+b") as file:
            os.pwrite(file.fileno(), data, offset)
