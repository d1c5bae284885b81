"""The limit in other people's images: under Apptainer, and with a C library from 2012."""

import platform
import sys

import pytest

from harness import BUILD, GiB
from harness.installs import conda_environment
from harness.limit import LIBRARY, LINKED, enforced

OLD_PROGRAM = r"""
#define _GNU_SOURCE
#include <dlfcn.h>
#include <gnu/libc-version.h>
#include <stdio.h>
#include <stdlib.h>
int main(void) {
  void* driver = dlopen("libcuda.so.1", RTLD_NOW);
  int (*allocate)(void*, size_t) = dlsym(driver, "cuMemAlloc_v2");
  unsigned long long address;
  int count = 0;
  while (count < 99 && allocate(&address, 1 << 30) == 0) count++;
  printf("%s %d %d\n", gnu_get_libc_version(), count, dlsym(RTLD_NEXT, "puts") == puts);
  return system("exit 0");
}
"""
# The stand-in needs a newer C library than that.
OLD_DRIVER = r"""
int cuCtxGetDevice(int* device) { return *device = 0; }
int cuCtxGetCurrent(void** context) { return *context = context, 0; }
int cuDeviceGetUuid_v2(char* uuid) { return __builtin_memcpy(uuid, "UUID", 16), 0; }
int cuMemAlloc_v2(long* address) { static long last; return *address = ++last, 0; }
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it names that system's files")
def test_it_limits_a_program_under_glibc_2_17(h100):
    root = conda_environment("glibc-2.17", "sysroot_linux-64=2.17").parent
    root /= "x86_64-conda-linux-gnu/sysroot"
    digits = h100.device()["uuid"].removeprefix("GPU-").replace("-", "")
    uuid = "".join(f"\\x{byte:02x}" for byte in bytes.fromhex(digits))
    gcc = ["gcc", f"--sysroot={root}", f"-B{root}/usr/lib64", f"-L{root}/usr/lib64", "-std=gnu99"]
    driver = h100.write("driver.c", OLD_DRIVER.replace('"UUID"', f'"{uuid}"'))
    h100.run(*gcc, "-shared", "-fPIC", driver, "-o", h100.folder / "libcuda.so.1")
    h100.run(*gcc, h100.write("old.c", OLD_PROGRAM), "-ldl", "-o", h100.folder / "old")
    loader = [root / "lib64/ld-2.17.so", "--library-path", f"{h100.folder}:{root}/lib64"]
    done = h100.run(*enforced(*loader, h100.folder / "old"))
    assert done.stdout == "2.17 10 1\n"


@pytest.mark.parametrize("flags", [[], ["--containall", "--cleanenv"]])
def test_it_follows_a_command_into_apptainer(h100, offline, install, flags):
    install("apptainer", "apptainer")
    if h100.run("unshare", "--user", "true", status=None).returncode:
        pytest.skip("this user may not make namespaces")
    # The image has the host's system folders, and what `--nv` would bring. It lacks the library.
    image = h100.folder / "image"
    for folder in ("usr", "etc", "proc", "sys", "dev", "tmp", "var/tmp"):
        (image / folder).mkdir(parents=True)
    for link in ("bin", "lib", "lib64"):
        (image / link).symlink_to(f"usr/{link}")
    binds = [
        "/usr",
        f"{LINKED}:/linked",
        f"{BUILD}/lib/gpuadmit/sim:/nv",
        f"{h100.socket}.sim:/sim",
    ]
    apptainer = ["apptainer", "--silent", "exec", "--userns", "--no-mount", "home,cwd,tmp"]
    apptainer += [*flags, "--bind", ",".join(binds), "--pwd", "/"]
    apptainer += ["--env", "GPUADMIT_SIM_DIR=/sim,LD_LIBRARY_PATH=/nv", image]
    assert h100.run(*offline, *apptainer, "test", "-e", LIBRARY, status=1).stderr == ""
    # A script that hides Apptainer from `gpuadmit run`.
    hidden = [
        sys.executable,
        "-c",
        "import os, sys; os.execvp('app' + 'tainer', ['x', *sys.argv[1:]])",
    ]
    for start in (apptainer, [*hidden, *apptainer[1:]]):
        done = h100.run(*offline, *enforced(*start, "/linked", "fill"))
        assert done.stdout.split() == [str(10 * GiB)] * 3
