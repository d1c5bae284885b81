import sys

import pytest

from harness import ROOT
from harness.limit import needs_plain_build


@pytest.fixture
def soak(host):
    """Runs it to its end. It keeps any logs in the host's folder, which goes with the test."""
    started = []

    def run(*words):
        env = {"PYTHONPATH": str(ROOT / "tests"), "TMPDIR": str(host.folder)}
        started.append(host.spawn(sys.executable, "-m", "soak", *words, env=env))
        return started[-1].finish(110)

    yield run
    # SIGKILL would leave its own processes behind.
    for process in started:
        process.terminate()
        process.wait()


@needs_plain_build
def test_in_a_short_soak_everything_happens_and_every_failure_has_a_cause(soak, host):
    done = soak("--minutes", 0.2, "--seed", 1)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count(" 0 unexplained") == 4
    assert list(host.folder.glob("gpuadmit-*")) == []


def test_a_soak_of_no_time_is_refused(soak):
    done = soak("--minutes", 0)
    assert done.returncode == 2
    assert "--minutes" in done.stderr.splitlines()[-1]
