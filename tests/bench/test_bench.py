import sys

import pytest

from harness import ROOT
from harness.paths import SANITIZED


@pytest.mark.skipif(SANITIZED, reason="Python cannot load a sanitized NVML stand-in")
def test_the_benchmark_takes_every_kind_of_measurement(host):
    bench = host.spawn(
        sys.executable,
        ROOT / "tests/bench/bench.py",
        "--quick",
        env={"PYTHONPATH": str(ROOT / "tests")},
    )
    done = bench.finish(110)
    assert done.returncode == 0, done.stderr
    for row in (
        "Acquire p99",
        "one commit",
        "blocked queue",
        "leaving / arriving",
        "600 of 600 served",
        "a grant from the queue",
        "without fair share 505; at most 10: met",
        "over a tenth",
        "longest during reports",
        "SIGKILL",
        "has yielded",
        "recallable grants",
        "preemptions lost",
        "Restart",
        "Idle",
        "Its floor",
        "pairs",
        "per GPU",
        "trivial system calls",
        "Four engines",
        "open streams",
        "192 of 192 answered",
        "found their model unloaded",
        "with --enforce: 0 of",
    ):
        assert row in done.stdout
