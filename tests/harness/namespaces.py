"""Command prefixes that give a process namespaces of its own."""

import os
import shlex
import shutil
import subprocess

import pytest

from harness.paths import SANITIZED


def unshare(*flags):
    """Skips the test where this user may not make those namespaces."""
    prefix = ["unshare", *(["--map-root-user"] if os.geteuid() else []), *flags]
    if subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("this user may not make namespaces")
    return prefix


def loopback_only(host):
    """One network for all the commands that get this prefix. It has loopback and nothing else."""
    script = "busybox ip link set lo up && echo up && exec sleep infinity"
    keeper = host.spawn(*unshare("--net"), "sh", "-c", script)
    assert keeper.line() == "up"
    as_its_root = ["--user", "--preserve-credentials"] if os.geteuid() else []
    return ["nsenter", f"--target={keeper.pid}", "--net", *as_its_root]


def with_mount(arguments):
    """Runs the command after `mount ARGUMENTS`, which nothing else sees."""
    return [*unshare("--mount"), "sh", "-c", f'mount {arguments} && exec "$@"', "sh"]


def with_boot_id(host, boot_id):
    return with_mount(f"--bind {host.write(boot_id, boot_id)} /proc/sys/kernel/random/boot_id")


def own_pids(*flags):
    """A PID namespace, as a container has. The socket's folder is shared with the host."""
    return unshare("--pid", "--fork", "--kill-child", *flags)


def in_container(host, mounts, entry_point, files=None, has_proc=False):
    """The words that start `entry_point` in a root with only busybox, `files` and `mounts`."""
    if SANITIZED:
        pytest.skip("a build with sanitizers is not static")
    prefix = own_pids("--mount")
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
    if has_proc:
        (root / "proc").mkdir()
        steps.append(f"mount -t proc proc {root}/proc")
    steps.append(shlex.join(["exec", "unshare", f"--root={root}", entry_point]) + ' "$@"')
    return [*prefix, "sh", "-c", " && ".join(steps), "sh"]
