"""Prints, as JSON, what lookups give under the limit, as "hook NAME" or "driver NAME".

Pointers are named from the libraries' files, since dlsym is among the things that are tried.
With "runtime PATH" it starts that CUDA runtime, and lists the pointers which that has kept.
"""

import ctypes
import json
import os
import re
import subprocess
import sys
from pathlib import Path

driver = ctypes.CDLL("libcuda.so.1")


def mappings(part):
    rows = (line.split() for line in Path("/proc/self/maps").read_text().splitlines())
    rows = [(*(int(end, 16) for end in row[0].split("-")), row[1], row[-1]) for row in rows]
    first = next(place for place, row in enumerate(rows) if part in row[3])
    last = max(place for place, row in enumerate(rows) if part in row[3])
    return rows[first : last + 2]  # its zeroed data follows without a name


def exports(part):
    base, _, _, path = mappings(part)[0]
    listed = subprocess.check_output(["nm", "-D", "--defined-only", path], text=True)
    found = re.findall(r"^(\w+) T (cu[A-Z]\w*)$", listed, re.M)
    return {name: base + int(offset, 16) for offset, name in found}


real, hooks = exports("libcuda.so"), exports("libgpuadmit-limit.so")
names = {address: f"driver {name}" for name, address in real.items()}
names |= {address: f"hook {name}" for name, address in hooks.items()}


def ask(lookup, name, version, flags):
    found = ctypes.c_void_p()
    status = lookup(name.encode(), ctypes.byref(found), version, ctypes.c_uint64(flags), None)
    return status, names.get(found.value, found.value)


def compare_lookups():
    """Each distinct pair of the driver's own answer and the program's."""
    newest = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(newest))
    majors = range(1000, newest.value + 1, 1000)
    versions = [major + 10 * minor for major in majors for minor in range(10)]
    plain = {re.sub(r"(_v\d+)?(_pt..)?$", "", name) for name in real} | {"cuNoSuchThing"}
    pairs = set()
    for lookup in ("cuGetProcAddress", "cuGetProcAddress_v2"):
        both = ctypes.CFUNCTYPE(ctypes.c_int)(real[lookup]), driver[lookup]
        for name in plain:
            for version in versions:
                for flags in (0, 1, 2):
                    pairs.add(tuple(ask(one, name, version, flags) for one in both))
    by_dlsym = {name: names.get(ctypes.cast(driver[name], ctypes.c_void_p).value) for name in real}
    return {"pairs": list(pairs), "dlsym": by_dlsym, "hooks": list(hooks)}


def start_runtime(path):
    status = ctypes.CDLL(path).cudaMalloc(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(1))
    kept = set()
    for start, end, access, _ in mappings(os.path.basename(path)):
        if access.startswith("rw"):
            kept.update(memoryview(ctypes.string_at(start, end - start)).cast("Q"))
    return {"status": status, "kept": [names[one] for one in kept & set(names)], "hooks": [*hooks]}


print(json.dumps(start_runtime(sys.argv[2]) if sys.argv[1:] else compare_lookups()))
