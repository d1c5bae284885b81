"""Programs that Debian lacks, from conda-forge."""

import shutil
import subprocess

import pytest

from harness.paths import ROOT


def conda_program(package, program=None):
    """The path of a program, which is installed into .deps/ unless it is on PATH."""
    program = program or package
    prefix = ROOT / ".deps" / "conda" / package
    if found := shutil.which(program) or shutil.which(program, path=prefix / "bin"):
        return found
    if not shutil.which("micromamba"):
        pytest.skip(f"needs {program}, or micromamba to install it")
    create = ["micromamba", "create", "--quiet", "--yes", "--prefix", prefix]
    subprocess.run([*create, "--channel", "conda-forge", package], check=True)
    return str(prefix / "bin" / program)
