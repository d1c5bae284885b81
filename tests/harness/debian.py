"""The .deb of the build under test, and a folder that dpkg takes for a system."""

import os
import subprocess

from harness.paths import BUILD


def build_package(host):
    pack = ["cpack", "--config", BUILD / "CPackConfig.cmake", "-B", host.folder]
    subprocess.run(pack, check=True)
    [package] = host.folder.glob("gpuadmit_*.deb")
    return package


class DebianRoot:
    """The host takes its programs, its config and its state from here."""

    def __init__(self, host):
        self.host = host
        self.path = host.folder / "root"
        host.write("root/var/lib/dpkg/status", "")
        host.env["PATH"] = f"{self.path}/usr/bin:/usr/bin:/bin:/usr/sbin:/sbin"
        host.config = self.path / "etc/gpuadmit/config.toml"
        host.state = self.path / "var/lib/gpuadmit"

    def dpkg(self, *words):
        # Only root may give the new user's files their modes, and fakeroot is enough for that.
        command = ["dpkg"] if os.geteuid() == 0 else ["fakeroot", "dpkg"]
        command += [f"--root={self.path}", "--log=/dev/null", "--force-script-chrootless,depends"]
        return self.host.run(*command, *words)
