"""Where the checkout and the programs under test are."""

import os
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("BUILD_DIR", ROOT / "build")).resolve()
BIN = BUILD / "bin"
DEPS = ROOT / ".deps"

_options = (BUILD / "CMakeCache.txt").read_text()
# What a program needs in order to be linked with this build's library.
SANITIZER_FLAGS = [
    flag
    for option, flag in [
        ("GPUADMIT_SANITIZE", "-fsanitize=address,undefined"),
        ("GPUADMIT_SANITIZE_THREADS", "-fsanitize=thread"),
    ]
    if f"{option}:BOOL=ON" in _options
]
SANITIZED = bool(SANITIZER_FLAGS)


def put_on_path(host, programs):
    """Has the host take its programs from this folder first."""
    host.env["PATH"] = f"{programs}:{host.env['PATH']}"
    return host
