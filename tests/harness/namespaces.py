"""Command prefixes that give a process namespaces of its own."""

import os
import subprocess

import pytest


def unshare(*flags):
    """Skips the test where this user may not make those namespaces."""
    prefix = ["unshare", *(["--map-root-user"] if os.geteuid() else []), *flags]
    if subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("this user may not make namespaces")
    return prefix


def with_mount(arguments):
    """Runs the command after `mount ARGUMENTS`, which nothing else sees."""
    return [*unshare("--mount"), "sh", "-c", f'mount {arguments} && exec "$@"', "sh"]


def with_boot_id(host, boot_id):
    return with_mount(f"--bind {host.write(boot_id, boot_id)} /proc/sys/kernel/random/boot_id")
