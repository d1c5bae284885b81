"""Prometheus's own checker."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from harness.paths import DEPS


def promtool():
    """The one on PATH, or else Debian's. That is only unpacked: installing it starts a server."""
    if found := shutil.which("promtool"):
        return found
    path = DEPS / "promtool"
    download = ["apt-get", "download", "-qq"]
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            # From Debian 13 on, it has a package of its own.
            if subprocess.run([*download, "promtool"], cwd=folder, capture_output=True).returncode:
                subprocess.run([*download, "prometheus"], cwd=folder, check=True)
            [package] = Path(folder).glob("*.deb")
            subprocess.run(["dpkg-deb", "--extract", package, folder], check=True)
            os.replace(Path(folder, "usr/bin/promtool"), path)
    return path
