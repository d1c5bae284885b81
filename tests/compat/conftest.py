"""What was written against the release keeps working, and its stored state opens whole."""

import subprocess
from pathlib import Path

import pytest

from harness import BUILD
from harness.paths import DEPS

HERE = Path(__file__).parent
NOT_IN_HISTORY = 77


def pytest_collection_modifyitems(items):
    # The time limit is for the test, and not for building the release.
    for item in items:
        if HERE in item.path.parents:
            item.add_marker(pytest.mark.timeout(240, func_only=True))


@pytest.fixture(scope="session")
def release():
    """The folder with the release's source/, and its installation in prefix/."""
    done = subprocess.run([HERE / "build-release"], stderr=subprocess.PIPE, text=True)
    if done.returncode == NOT_IN_HISTORY:
        pytest.skip(done.stderr.strip())
    assert done.returncode == 0, done.stderr
    return DEPS / "release"


@pytest.fixture
def released(release):
    return release / "prefix"


@pytest.fixture
def current(host):
    """An installation of the build under test."""
    host.run("cmake", "--install", BUILD, "--prefix", host.folder / "current")
    return host.folder / "current"
