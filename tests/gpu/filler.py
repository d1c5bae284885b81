#!/usr/bin/env python3
"""Allocates on its first GPU, in one of several ways, until memory runs out.

It prints one line of JSON and keeps the memory until its input ends. Status 77 means that this
Python has no such CUDA runtime or PyTorch. With "time" it prints the time of cuMemAlloc instead.
With "obey" it only makes a context, and runs kernels from each line "work" until a line "rest".
"""

from __future__ import annotations

import ctypes
import ctypes.util
import json
import os
import select
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

STEP = 256 << 20
OUT_OF_MEMORY = 2
TORCH_ALLOCATORS = {
    "torch": "",
    "torch-expandable": "expandable_segments:True",
    "torch-async": "backend:cudaMallocAsync",
}
WAYS = ["driver", "driver-async", "runtime", "runtime-async", *TORCH_ALLOCATORS]

# The driver compiles this itself, for any GPU since Maxwell.
KERNEL = b"""
.version 5.0
.target sm_50
.address_size 64
.visible .entry nothing() { ret; }
"""
# The total that it is shown, and a function that takes one step or says that memory has run out.
Way = tuple[int, Callable[[], bool]]


def check(status: int) -> None:
    if status != 0:
        sys.exit(f"CUDA error {status}")


def start_driver() -> ctypes.CDLL:
    driver, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    check(driver.cuInit(0))
    check(driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0))
    check(driver.cuCtxSetCurrent(context))
    return driver


def load_runtime() -> ctypes.CDLL:
    """That of NVIDIA's Python packages, or else of the toolkit."""
    places = [path for folder in sys.path for path in Path(folder).glob("nvidia/*/lib")]
    places.append(Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "lib64"))
    found = [str(path) for place in places for path in place.glob("libcudart.so.*")]
    name = found[0] if found else ctypes.util.find_library("cudart")
    if name is None:
        sys.exit(77)
    return ctypes.CDLL(name)


def with_library(library: ctypes.CDLL, get_info: str, allocate: str) -> Way:
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    check(library[get_info](ctypes.byref(free), ctypes.byref(total)))

    def step() -> bool:
        status = library[allocate](ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(STEP), None)
        check(0 if status == OUT_OF_MEMORY else status)
        return bool(status == 0)

    return total.value, step


def with_torch(allocator: str) -> Way:
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = allocator
    try:
        import torch
    except ImportError:
        sys.exit(77)
    if torch.version.cuda is None:
        sys.exit(77)
    tensors = []

    def step() -> bool:
        try:
            tensors.append(torch.ones(STEP, dtype=torch.uint8, device="cuda"))
        except torch.cuda.OutOfMemoryError:
            return False
        torch.cuda.synchronize()
        return True

    return torch.cuda.get_device_properties(0).total_memory, step


def start(way: str) -> Way:
    if way in TORCH_ALLOCATORS:
        return with_torch(TORCH_ALLOCATORS[way])
    is_async = way.endswith("async")
    if way.startswith("runtime"):
        allocate = "cudaMallocAsync" if is_async else "cudaMalloc"
        return with_library(load_runtime(), "cudaMemGetInfo", allocate)
    allocate = "cuMemAllocAsync" if is_async else "cuMemAlloc_v2"
    return with_library(start_driver(), "cuMemGetInfo_v2", allocate)


def time_allocations() -> float:
    driver, address, times = start_driver(), ctypes.c_uint64(), []
    allocate, free = driver.cuMemAlloc_v2, driver.cuMemFree_v2
    arguments = ctypes.byref(address), ctypes.c_size_t(2 << 20)
    for _ in range(2000):
        began = time.perf_counter_ns()
        status = allocate(*arguments)
        times.append(time.perf_counter_ns() - began)
        check(status or free(address))
    return statistics.median(times)


def obey() -> None:
    """Prints each order as it takes it."""
    driver, module, kernel = start_driver(), ctypes.c_void_p(), ctypes.c_void_p()
    check(driver.cuModuleLoadData(ctypes.byref(module), KERNEL))
    check(driver.cuModuleGetFunction(ctypes.byref(kernel), module, b"nothing"))
    while order := sys.stdin.readline().strip():
        print(order, flush=True)
        while order == "work" and not select.select([sys.stdin], [], [], 0.01)[0]:
            for _ in range(100):
                check(driver.cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, None, None, None))
            check(driver.cuCtxSynchronize())


def main(way: str) -> None:
    if way == "obey":
        obey()
        return
    if way == "time":
        print(time_allocations())
        return
    total, step = start(way)
    # One step past the total shows a missing limit, and harms nobody.
    most, steps = int(os.environ["GPUADMIT_BYTES"]) // STEP + 1, 0
    while steps < most and step():
        steps += 1
    print(json.dumps({"total": total, "allocated": steps * STEP}), flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    main(sys.argv[1])
