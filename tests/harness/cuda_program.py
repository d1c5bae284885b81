"""A CUDA program that runs each line of its input as Python, and prints the value.

`cu.MemFree_v2(address)` calls the driver and gives its status. `get.MemAlloc_v2(size)` passes a
first argument for the result and gives that, or raises Failed. The driver is reached by dlsym, or
with the argument "lookup" as the runtime does it, by cuGetProcAddress.
"""

import ctypes
import os  # noqa: F401
import re
import struct
import subprocess  # noqa: F401
import sys

MiB, GiB = 1 << 20, 1 << 30
DEVICE, HOST = 1, 3
driver = ctypes.CDLL("libcuda.so.1")
Function = ctypes.CFUNCTYPE(ctypes.c_int)


class Failed(Exception):
    pass


def look_up(name):
    """It first asks the lookup for itself."""
    plain, second, stream = re.fullmatch(r"(.*?)(_v2)?(_ptsz)?", name).groups()
    lookup, found = driver.cuGetProcAddress_v2, ctypes.c_void_p()
    assert lookup(b"cuGetProcAddress", ctypes.byref(found), 13000, ctypes.c_uint64(0), None) == 0
    lookup = Function(found.value)
    version, flags = 13000 if second else 2000, ctypes.c_uint64(2 if stream else 1)
    assert lookup(plain.encode(), ctypes.byref(found), version, flags, None) == 0
    return Function(found.value)


class Calls:
    def __getattr__(self, name):
        function = look_up(f"cu{name}") if sys.argv[1:] == ["lookup"] else driver[f"cu{name}"]
        return lambda *given: function(
            *(ctypes.c_uint64(one) if isinstance(one, int) else one for one in given)
        )


class Results:
    def __getattr__(self, name):
        def call(*given):
            result = ctypes.c_uint64()
            check(getattr(cu, name)(ctypes.byref(result), *given))
            return result.value

        return call


cu, get = Calls(), Results()


def check(status):
    if status:
        raise Failed(status)


def use(device):
    check(cu.Init(0))
    check(cu.CtxSetCurrent(get.DevicePrimaryCtxRetain(device)))


def out():
    return ctypes.byref(ctypes.c_uint64())


def info(version="_v2"):
    """Free and total."""
    total = ctypes.c_uint64()
    return getattr(get, f"MemGetInfo{version}")(ctypes.byref(total)), total.value


def nvml(index=0):
    """Total, free and used, and in the second version total, reserved, free and used."""
    library, device = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.c_void_p()
    check(library.nvmlInit_v2())
    check(library.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(device)))
    first, second = (ctypes.c_uint64 * 3)(), (ctypes.c_uint64 * 5)(2 << 24 | 40)
    check(library.nvmlDeviceGetMemoryInfo(device, first))
    check(library.nvmlDeviceGetMemoryInfo_v2(device, second))
    return list(first), list(second)[1:]


def at(kind=DEVICE, device=0):
    """The properties of a handle or a pool."""
    return struct.pack("iiii", 1, 0, kind, device) + bytes(80)


def shape(*sides, flags=0, form=1, channels=1, width="Q"):
    """That of an array, by default of bytes."""
    return struct.pack(f"{len(sides)}{width}III", *sides, form, channels, flags)


def keeping_pool(device=0):
    """One that gives nothing back unless it is trimmed."""
    pool = get.MemPoolCreate(at(DEVICE, device))
    check(cu.MemPoolSetAttribute(pool, 4, struct.pack("Q", 2**64 - 1)))
    return pool


def capture(*steps):
    """A graph that allocates each size in turn. For None, it frees the newest."""
    stream, live, graph = get.StreamCreate(0), [], ctypes.c_uint64()
    check(cu.StreamBeginCapture_v2(stream, 0))
    for step in steps:
        if step:
            live.append(get.MemAllocAsync(step, stream))
        else:
            check(cu.MemFreeAsync(live.pop(), stream))
    check(cu.StreamEndCapture(stream, ctypes.byref(graph)))
    return graph.value


if __name__ == "__main__":
    for line in sys.stdin:
        *statements, last = line.strip().split("; ")
        try:
            exec("; ".join(statements))
            print(repr(eval(last)), flush=True)
        except Failed as failure:
            print(repr(f"error {failure}"), flush=True)
