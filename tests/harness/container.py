"""What a container is to gpuadmit: an empty root, its own PID namespace, and mounts."""

import shlex
import shutil
import subprocess

import pytest

from harness.paths import BUILD


def in_container(host, mounts, entry_point, files=None):
    """The words that start `entry_point` in a root with only busybox, `files` and `mounts`."""
    if "GPUADMIT_SANITIZE:BOOL=ON" in (BUILD / "CMakeCache.txt").read_text():
        pytest.skip("a build with sanitizers is not static")
    unshare = ["unshare", "--map-root-user", "--mount", "--pid", "--fork", "--kill-child"]
    if subprocess.run([*unshare, "true"], check=False).returncode != 0:
        pytest.skip("this user may not make namespaces")
    root = host.folder / "root"
    (root / "bin").mkdir(parents=True)
    shutil.copy("/bin/busybox", root / "bin/sh")
    for name, text in (files or {}).items():
        host.write(f"root/{name}", text)
    steps = []
    for source, target in mounts.items():
        inside = root / str(target).lstrip("/")
        if source.is_dir():
            inside.mkdir(parents=True)
        else:
            inside.touch()
        steps.append(shlex.join(["mount", "--bind", str(source), str(inside)]))
    steps.append(shlex.join(["exec", "unshare", f"--root={root}", entry_point]) + ' "$@"')
    return [*unshare, "sh", "-c", " && ".join(steps), "sh"]
