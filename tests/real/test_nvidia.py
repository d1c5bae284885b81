"""The limit with NVIDIA's own driver library, runtime and Python packages. None needs a GPU."""

import json
import re
import sys
import sysconfig
from pathlib import Path

import pytest

from harness import GiB
from harness.installs import conda_environment
from harness.limit import enforced

LOOKUPS = [sys.executable, Path(__file__).with_name("lookups.py")]
RUNTIME = Path(sysconfig.get_path("purelib"), "nvidia/cu13/lib/libcudart.so.13")

# The names under which a driver would allocate, free or report device memory.
SUSPECT = re.compile(
    r"Mem(?!cpy|set|Op)|Array|Alloc|Pool|Instantiate|Upload|GraphLaunch|GraphExecDestroy"
    r"|Ctx(Destroy|Detach|Release|Reset$)|GetProcAddress|(?<!Green)(Ctx|Stream|Event)Synchronize"
)
# Those among them that need no hook, in any version, and why.
HARMLESS = {
    "they only read or set properties": """
        Array3DGetDescriptor ArrayGetDescriptor ArrayGetMemoryRequirements ArrayGetPlane
        ArrayGetSparseProperties CtxGetSharedMemConfig CtxSetSharedMemConfig DeviceGetDefaultMemPool
        DeviceGetGraphMemAttribute DeviceGetMemPool DeviceSetGraphMemAttribute DeviceSetMemPool
        FuncSetSharedMemConfig GraphMemAllocNodeGetParams GraphMemFreeNodeGetParams LogsDumpToMemory
        MemAdvise MemGetAccess MemGetAddressRange MemGetAllocationGranularity MemGetAttribute
        MemGetAllocationPropertiesFromHandle MemPoolGetAccess MemPoolGetAttribute MemPoolSetAccess
        MemPoolSetAttribute MemRangeGetAttribute MemRangeGetAttributes MemSetAccess MemSetMemPool
        MipmappedArrayGetLevel MipmappedArrayGetMemoryRequirements MipmappedArrayGetSparseProperties
        OccupancyAvailableDynamicSMemPerBlock StreamAttachMemAsync SurfRefGetArray SurfRefSetArray
        TexRefGetArray TexRefGetMipmappedArray TexRefSetArray TexRefSetMipmappedArray""",
    "they concern the host's memory, or only addresses": """
        MemAddressFree MemAddressReserve MemAllocHost MemFreeHost MemHostAlloc
        MemHostGetDevicePointer MemHostGetFlags MemHostRegister MemHostUnregister""",
    "they work on memory that is counted already": """
        MemBatchDecompressAsync MemDiscardAndPrefetchBatchAsync MemDiscardBatchAsync
        MemPrefetchAsync MemPrefetchBatchAsync MulticastBindMem GreenCtxDestroy""",
    "a graph's nodes are counted when it is launched": "GraphAddMemAllocNode GraphAddMemFreeNode",
    "they share memory, which counts for the process that allocated it": """
        DestroyExternalMemory ExternalMemoryGetMappedBuffer ExternalMemoryGetMappedMipmappedArray
        GraphicsResourceGetMappedMipmappedArray GraphicsSubResourceGetMappedArray
        ImportExternalMemory IpcCloseMemHandle IpcGetMemHandle IpcOpenMemHandle
        MemExportToShareableHandle MemGetHandleForAddressRange MemImportFromShareableHandle
        MemPoolExportPointer MemPoolExportToShareableHandle MemPoolImportFromShareableHandle
        MemPoolImportPointer""",
}


def unknown_allocators(exports, hooks):
    harmless = {f"cu{name}" for names in HARMLESS.values() for name in names.split()}
    plain = {name: re.sub(r"(_v\d+)?(_pt..)?$", "", name) for name in exports if name not in hooks}
    return [name for name, it in plain.items() if SUSPECT.search(it) and it not in harmless]


@pytest.fixture(params=["cuda-compat", "cuda-compat=12"])
def real_driver(request):
    """The words that start a program with NVIDIA's libcuda.so.1, the newest or that of CUDA 12."""
    folder = conda_environment(request.param.replace("=", "-"), request.param).parent
    return ["env", f"LD_LIBRARY_PATH={folder}/cuda-compat"]


def output_of(host, offline, *command):
    done = host.spawn(*offline, *enforced(*command)).finish(120)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_each_lookup_gives_our_hook_for_an_allocator_and_else_the_drivers_own(
    h100, offline, real_driver
):
    found = output_of(h100, offline, *real_driver, *LOOKUPS)
    hooks, exports = set(found["hooks"]), found["dlsym"]
    assert len(exports) > 600
    assert unknown_allocators(exports, hooks) == []

    def wanted(pointer):
        """One that the driver does not export could be a new allocator, and has no name here."""
        name = pointer and pointer.removeprefix("driver ")
        return f"hook {name}" if name in hooks else pointer

    assert exports == {name: wanted(f"driver {name}") for name in exports}
    assert [ours for _, ours in found["pairs"]] == [
        [status, wanted(pointer)] for (status, pointer), _ in found["pairs"]
    ]
    given = {pointer for _, (_, pointer) in found["pairs"]}
    assert given >= {f"hook {name}" for name in hooks & set(exports)} | {"driver cuLaunchKernel"}


def test_an_allocator_that_a_newer_driver_adds_would_be_noticed():
    new = ["cuMemAlloc_v3", "cuMemReserveLater", "cuTensorArrayCreate", "cuGraphLaunch_v2_ptsz"]
    assert unknown_allocators(["cuMemAlloc_v2", "cuMemcpy", *new], {"cuMemAlloc_v2"}) == new


@pytest.mark.parametrize("driver", ["NVIDIA's", "the stand-in"])
def test_the_runtime_takes_our_hooks_and_no_way_around_them(h100, offline, driver):
    """It then stops: at cuInit without a GPU, and at the stand-in's lack of private tables."""
    folder = conda_environment("cuda-compat", "cuda-compat").parent / "cuda-compat"
    prefix = ["env", f"LD_LIBRARY_PATH={folder}"] if driver == "NVIDIA's" else []
    found = output_of(h100, offline, *prefix, *LOOKUPS, "runtime", RUNTIME)
    assert found["status"] != 0
    taken = (
        "MemAlloc_v2",
        "MemFree_v2",
        "MemAllocAsync_ptsz",
        "MemGetInfo_v2",
        "DeviceTotalMem_v2",
    )
    assert set(found["kept"]) >= {f"hook cu{name}" for name in taken} | {"driver cuDeviceGet"}
    assert [name for name in found["hooks"] if f"driver {name}" in found["kept"]] == []


CLIENT = """
import json, pynvml
from cuda.bindings import driver as cu
GiB = 1 << 30
cu.cuInit(0)
cu.cuCtxSetCurrent(cu.cuDevicePrimaryCtxRetain(0)[1])
on_gpu = cu.CUmemAllocationProp()
on_gpu.type = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
on_gpu.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
ways = [cu.cuMemAlloc, lambda n: cu.cuMemAllocAsync(n, 0), lambda n: cu.cuMemCreate(n, on_gpu, 0)]
statuses = [way(3 * GiB)[0].name for way in ways * 2]
pynvml.nvmlInit()
device = pynvml.nvmlDeviceGetHandleByIndex(0)
shown = [pynvml.nvmlDeviceGetMemoryInfo(device, one) for one in (None, pynvml.nvmlMemory_v2)]
sizes = [cu.cuMemGetInfo()[1:], *((one.free, one.total) for one in shown)]
print(json.dumps([statuses, sizes, cu.cuDeviceTotalMem(0)[1]]))
"""


def test_cuda_bindings_and_nvidia_ml_py_see_a_gpu_the_size_of_the_grant(h100, offline):
    statuses, sizes, total = output_of(h100, offline, sys.executable, "-c", CLIENT)
    assert statuses == ["CUDA_SUCCESS"] * 3 + ["CUDA_ERROR_OUT_OF_MEMORY"] * 3
    assert (sizes, total) == ([[GiB, 10 * GiB]] * 3, 10 * GiB)
