"""A daemon whose disk can stall and whose clock can be set: see tests/e2e/slow_host.cc."""

import contextlib
import os

from harness.paths import BUILD


def slow_environment(host):
    return {
        "LD_PRELOAD": str(BUILD / "tests/libslow_host.so"),
        "GPUADMIT_TEST_HOLD": str(host.folder),
        "ASAN_OPTIONS": os.environ.get("ASAN_OPTIONS", "") + ":verify_asan_link_order=0",
    }


@contextlib.contextmanager
def holding(host, name):
    """Blocks the daemon's calls of this kind. Yields a test of whether one is blocked."""
    gate = host.write(name, "")
    try:
        yield gate.with_suffix(".held").exists
    finally:
        gate.unlink()


def shift_clock(host, seconds):
    host.write("clock.new", str(seconds)).rename(host.folder / "clock")
