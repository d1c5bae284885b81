import sys

import pytest

from harness import ROOT


def test_the_benchmark_measures_a_cluster(host):
    command = [sys.executable, ROOT / "tests/bench/bench.py", "--quick", "kubernetes"]
    done = host.spawn(*command, env={"PYTHONPATH": str(ROOT / "tests")}).finish(250)
    assert done.returncode == 0, done.stderr
    if "is left out" in done.stdout:
        pytest.skip(done.stdout)
    for row in ("its command runs", "claims, CPU", "claims, resident", "Scheduling on 20 nodes"):
        assert row in done.stdout
