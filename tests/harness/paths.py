"""Where the checkout and the programs under test are."""

import os
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("BUILD_DIR", ROOT / "build")).resolve()
BIN = BUILD / "bin"
SANITIZED = "GPUADMIT_SANITIZE:BOOL=ON" in (BUILD / "CMakeCache.txt").read_text()
