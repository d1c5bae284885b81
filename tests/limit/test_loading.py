"""The library is safe to load into any program."""

import re
import shutil
import sys

import pytest

from harness import BUILD, ROOT, GiB
from harness.limit import LIBRARY, LINKED, enforced, needs_plain_build

pytestmark = needs_plain_build
INTERPOSER = BUILD / "tests/limit/libinterposer.so"
OF_LIBC = {"__asan_default_options"}
OF_LIBC |= {"dlsym", "fexecve", "popen", "posix_spawn", "posix_spawnp", "system"}
OF_LIBC |= {f"exec{kind}" for kind in ("l", "le", "lp", "v", "ve", "veat", "vp", "vpe")}


def symbols(host, *options):
    lines = host.run("nm", "--dynamic", *options, LIBRARY).stdout.splitlines()
    return {line.split()[-1] for line in lines if " A " not in line}


def python(host, code, **options):
    return host.run(*enforced(sys.executable, "-ISc", code), **options)


def test_it_exports_only_its_hooks(host):
    listed = (ROOT / "client/limit/driver.h").read_text().partition("GPUADMIT_HELPERS")[0]
    hooks = set(re.findall(r"X\((\w\w+)\)", listed))
    assert {name.partition("@")[0] for name in symbols(host, "--defined-only")} == hooks | OF_LIBC


def test_it_needs_only_the_c_library_and_no_version_of_it(host):
    needed = re.findall(r"NEEDED.*\[(.*)\]", host.run("readelf", "-d", LIBRARY).stdout)
    assert needed == ["libdl.so.2"]
    undefined = symbols(host, "--undefined-only")
    assert "malloc" in undefined
    assert [name for name in undefined if re.search("@|^_Z|^__cxa|^__gxx", name)] == []


def test_a_program_without_cuda_sees_no_driver_and_opens_nothing(h100):
    code = """
import ctypes, os
own = ctypes.CDLL(None)
print([hasattr(own, name) for name in ("cuInit", "nvmlDeviceGetMemoryInfo", "cuserid")])
print(os.listdir("/proc/self/fd"), os.listdir("/proc/self/task") == [str(os.getpid())])
maps = open("/proc/self/maps").read()
print([name for name in ("libcuda", "memfd", "libstdc++") if name in maps])
"""
    done = python(h100, code)
    assert done.stdout == "[False, False, True]\n['0', '1', '2', '3'] True\n[]\n"
    assert done.stderr == ""


@pytest.mark.parametrize("order", ["{interposer}", "{library} {interposer}"])
def test_rtld_next_still_means_after_the_caller(h100, order):
    preload = order.format(interposer=INTERPOSER, library=LIBRARY)
    code = "import os; print(os.getppid() - int(open('/proc/self/stat').read().split()[3]))"
    done = h100.run(*enforced("env", f"LD_PRELOAD={preload}", sys.executable, "-ISc", code))
    assert done.stdout == "1000\n"


def test_the_users_own_preload_wraps_the_driver_within_the_limit(h100):
    done = h100.run(*enforced(LINKED, "fill", mem="4MiB"), env={"LD_PRELOAD": str(INTERPOSER)})
    assert (done.stdout.split()[0], done.stderr.count("interposed")) == (str(4 << 20), 3)


def test_a_driver_that_the_user_preloads_comes_after_the_limit(h100):
    preload = f"libm.so.6 {BUILD}/lib/gpuadmit/sim/libcuda.so.1"
    outside = h100.run(*enforced(LINKED, "fill"), env={"LD_PRELOAD": preload})
    inside = h100.run(*enforced("env", f"LD_PRELOAD={preload} {LIBRARY}", LINKED, "fill"))
    assert outside.stdout.split() == inside.stdout.split() == [str(10 * GiB)] * 3


def library(host, name, text, *options):
    path = host.folder / name
    host.run("gcc", "-shared", "-fPIC", host.write("a.c", text), "-o", path, *options)
    return path


def test_a_stub_that_loads_the_driver_at_its_first_call_still_gets_it(h100):
    stub = library(
        h100, "stub.so", "int cuInit(int x) { return 9; } int go() { return cuInit(0); }"
    )
    assert python(h100, f"import ctypes; print(ctypes.CDLL('{stub}').go())").stdout == "0\n"


def test_a_program_can_close_a_driver_that_fails_and_is_limited_on_the_next(h100):
    bad = library(h100, "bad.so", "int cuInit() { return 34; }", "-Wl,-soname,libcuda.so.1")
    code = f"""
import _ctypes, ctypes
for name in ("{bad}", "libcuda.so.1"):
    driver, total = ctypes.CDLL(name), ctypes.c_size_t()
    if driver.cuInit(0):
        _ctypes.dlclose(driver._handle)
print(driver.cuDeviceTotalMem_v2(ctypes.byref(total), 0), total.value)
"""
    assert python(h100, code).stdout == f"0 {10 * GiB}\n"


def test_a_search_of_the_process_finds_the_driver_only_where_it_would_have(h100):
    text = 'void* dlsym(void*, char*); int go() { return dlsym(0, "cuInit") != 0; }'
    sim = BUILD / "lib/gpuadmit/sim"
    apart = library(h100, "apart.so", text)
    linked = library(h100, "linked.so", text, "-Wl,--no-as-needed", sim / "libcuda.so.1")
    code = f"""
from ctypes import *
print(CDLL("{linked}").go(), CDLL("{apart}").go(), hasattr(CDLL(None), "cuInit"))
CDLL("libcuda.so.1", RTLD_GLOBAL)
print(CDLL("{apart}").go(), hasattr(CDLL(None), "cuInit"))
"""
    bare = h100.sim("exec", sys.executable, "-c", code).stdout
    assert python(h100, code).stdout == bare == "1 0 False\n1 True\n"


def test_without_a_grant_it_changes_nothing(h100):
    done = h100.sim("exec", LINKED, "fill", env={"LD_PRELOAD": str(LIBRARY)})
    assert min(map(int, done.stdout.split())) > 78 * GiB


C_PROGRAM = r"""
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdlib.h>
int main(void) { return dlsym(RTLD_DEFAULT, "puts") == 0 || system("echo ran"); }
"""


@pytest.mark.parametrize("compiler", ["musl-gcc", "gcc -fsanitize=address"])
def test_a_program_with_another_libc_or_with_address_sanitizer_runs(h100, compiler):
    if not shutil.which(compiler.split()[0]):
        pytest.skip(f"there is no {compiler}")
    h100.run(*compiler.split(), h100.write("a.c", C_PROGRAM), cwd=h100.folder)
    done = h100.run(*enforced("env", "-i", h100.folder / "a.out"))
    assert (done.stdout, done.stderr) == ("ran\n", "")
