"""Every way to allocate, free and report device memory, within one process."""

import pytest

from harness import H100_VISIBLE, GiB, MiB, gpu, machine
from harness.limit import CONTEXT, LINKED, OUT_OF_MEMORY, Job, enforced, needs_plain_build

pytestmark = needs_plain_build

# Each allocates N, and frees `a`. The first versions have 32 bits, so N is at most 3 GiB.
WAYS = [
    ("MemAlloc_v2(N)", "MemFree_v2(a)"),
    ("MemAlloc(N)", "MemFree(a)"),
    ("MemAlloc_v2(N)", "MemFreeAsync(a, 0)"),
    ("MemAllocManaged(N, 1)", "MemFree_v2(a)"),
    ("MemAllocPitch_v2(out(), 1000, N // 1024, 4)", "MemFree_v2(a)"),
    ("MemAllocPitch(out(), 1000, N // 1024, 4)", "MemFree(a)"),
    ("ArrayCreate_v2(shape(1024, N // 1024))", "ArrayDestroy(a)"),
    ("ArrayCreate(shape(64, N // 1024, form=0x20, channels=4, width='I'))", "ArrayDestroy(a)"),
    ("Array3DCreate_v2(shape(32, 32, N // 1024))", "ArrayDestroy(a)"),
    ("Array3DCreate(shape(32, 32, N // 1024, width='I'))", "ArrayDestroy(a)"),
    ("MipmappedArrayCreate(shape(1024, N // 1024, 0), 1)", "MipmappedArrayDestroy(a)"),
    ("MemCreate(N, at(), 0)", "MemRelease(a)"),
    ("MemAllocAsync(N, 0)", "MemFreeAsync(a, 0) or cu.StreamSynchronize(0)"),
    ("MemAllocAsync_ptsz(N, 0)", "MemFreeAsync_ptsz(a, 0) or cu.StreamSynchronize_ptsz(0)"),
    ("MemAllocFromPoolAsync(N, pool, 0)", "MemFree_v2(a) or cu.CtxSynchronize()"),
    ("MemAllocFromPoolAsync_ptsz(N, pool, 0)", "MemFreeAsync(a, 0) or cu.EventSynchronize(0)"),
]


@pytest.mark.parametrize("route", ["dlsym", "lookup"])
def test_each_way_to_allocate_is_counted_refused_and_given_back(h100, route):
    for allocate, free in WAYS:
        job = Job(h100, route, mem="2GiB")
        cuda, sibling = job.first, job.join()
        cuda("use(0); N = GiB; pool = get.MemPoolCreate(at()); None")
        assert cuda(f"a = get.{allocate}; info()") == (GiB, 2 * GiB), allocate
        assert cuda(f"N = GiB + 2 * MiB; get.{allocate}") == OUT_OF_MEMORY, allocate
        assert job.really_allocated() == GiB, allocate
        assert cuda(f"cu.{free}") == 0
        assert sibling.free() == 2 * GiB, free
        assert cuda(f"N = 2 * GiB; a = get.{allocate}; info()") == (0, 2 * GiB), allocate
        h100.end(cuda.process)
        h100.end(sibling.process)


@pytest.mark.parametrize("mode", ["fill", "threads"])
def test_a_program_that_is_linked_to_the_driver_gets_exactly_its_grant(h100, mode):
    done = h100.run(*enforced(LINKED, mode))
    assert done.stdout.split() == [str(10 * GiB)] * 3
    assert done.stderr == (
        "gpuadmit: out of memory for 2.0 MiB: grant 1-1 is for 10.0 GiB, "
        "and its processes use 10.0 GiB; raise --mem\n"
    )


def test_an_allocation_and_its_free_make_no_system_call(h100):
    assert h100.run(*enforced(LINKED, "quiet")).stdout == "quiet\n"


def test_the_limit_is_exact_to_the_byte(cuda):
    assert cuda("a = get.MemAlloc_v2(10 * GiB - 1000); info()[0]") == 1000
    assert cuda("get.MemAlloc_v2(1001)") == OUT_OF_MEMORY
    assert cuda("a = get.MemAlloc_v2(1000); info()[0]") == 0


def test_the_drivers_padding_cannot_double_the_grant(h100):
    job = Job(h100, mem="1GiB")
    statuses = job.first("use(0); [cu.MemAlloc_v2(out(), MiB + 1) for _ in range(1000)]")
    assert statuses.count(0) == 544
    assert job.really_allocated() == GiB + 64 * MiB


def test_every_report_shows_the_grant_and_never_more_than_is_really_free(h100, cuda):
    cuda("get.MemAlloc_v2(7 * GiB)")
    assert cuda("info(), get.DeviceTotalMem_v2(0)") == ((3 * GiB, 10 * GiB), 10 * GiB)
    assert cuda("info(''), get.DeviceTotalMem(0)") == ((3 * GiB, 2**32 - 1), 2**32 - 1)
    assert cuda("nvml()") == ([10 * GiB, 3 * GiB, 7 * GiB], [10 * GiB, 0, 3 * GiB, 7 * GiB])
    h100.gpu_process(H100_VISIBLE - CONTEXT - 8 * GiB)
    assert cuda("info(), nvml()[0]") == ((GiB, 10 * GiB), [10 * GiB, GiB, 9 * GiB])
    # The driver's own refusal leaves no charge behind.
    assert cuda("get.MemAlloc_v2(2 * GiB)") == OUT_OF_MEMORY
    assert cuda("a = get.MemAlloc_v2(GiB); info()[0]") == 0


def test_each_gpu_has_its_own_limit_and_one_outside_the_grant_has_nothing(host):
    host.start(machine(gpu(), gpu(), gpu()))
    job = Job(host, words=["--enforce", "--gpus", 2, "--device", "1,2"])
    cuda = job.first
    assert cuda("use(0); a = get.MemAlloc_v2(10 * GiB); use(1); info()[0]") == 10 * GiB
    assert cuda("get.MemCreate(2 * MiB, at(DEVICE, 0), 0)") == OUT_OF_MEMORY
    assert cuda("s = get.StreamCreate(0); use(0); a = get.MemAllocAsync(GiB, s); None") is None
    cuda("get.MemAllocFromPoolAsync(2 * GiB, get.DeviceGetDefaultMemPool(1), 0)")
    assert [cuda(f"nvml({index})[0][1]") for index in range(3)] == [H100_VISIBLE, 0, 7 * GiB]

    astray = job.join(CUDA_VISIBLE_DEVICES="0,2")
    assert astray("info()") == (0, H100_VISIBLE)
    for call in ("MemAlloc_v2(1)", "MemAllocAsync(1, 0)", "MemCreate(2 * MiB, at(), 0)"):
        assert astray(f"get.{call}") == OUT_OF_MEMORY
    assert astray("use(1); info()[0]") == 7 * GiB
    assert "CUDA_VISIBLE_DEVICES" in astray.process.finish().stderr


def test_a_mipmapped_array_counts_all_its_levels(job):
    job.first("get.MipmappedArrayCreate(shape(65536, 65536, 0), 3)")
    assert job.really_allocated() == 10 * GiB - job.first.free() == 5 * GiB + 256 * MiB


def test_a_handles_memory_lasts_until_its_last_release_and_unmap(job, cuda):
    cuda("h = [get.MemCreate(GiB, at(), 0) for _ in range(3)]; base = 1 << 40; None")
    assert cuda("[cu.MemMap(base + i * GiB, GiB, 0, h[i], 0) for i in range(3)]") == [0] * 3
    assert cuda("cu.MemMap(base + 9 * GiB, GiB, 0, h[0], 0)") == 0
    assert cuda("[cu.MemRelease(one) for one in h], info()[0]") == ([0] * 3, 7 * GiB)
    assert cuda("get.MemRetainAllocationHandle(base + GiB + 5) == h[1]")
    assert cuda("cu.MemUnmap(base, 3 * GiB), info()[0]") == (0, 8 * GiB)
    assert job.really_allocated() == 2 * GiB
    assert cuda("cu.MemRelease(h[1]), info()[0]") == (0, 9 * GiB)
    assert cuda("cu.MemUnmap(base, 10 * GiB), info()[0]") == (0, 10 * GiB)


def test_a_sparse_array_takes_nothing_but_keeps_its_tiles_handle(job, cuda):
    cuda("a = get.Array3DCreate_v2(shape(GiB, GiB, 0, flags=0x40)); None")
    cuda("h = get.MemCreate(GiB, at(), 0); m = struct.pack('iQ40xiiQ24x', 0, a, 1, 0, h); None")
    assert cuda("cu.MemMapArrayAsync(m + m, 2, 0), cu.MemRelease(h), info()[0]") == (0, 0, 9 * GiB)
    assert cuda("cu.ArrayDestroy(a), info()[0]") == (0, 10 * GiB)
    assert job.really_allocated() == 0


def test_memory_on_the_host_and_imported_memory_are_not_counted(cuda):
    cuda("a = get.MemAlloc_v2(GiB); h = get.MemImportFromShareableHandle(0, 1); None")
    assert cuda("cu.MemCreate(out(), 20 * GiB, at(HOST), 0)") == 0
    assert cuda("cu.MemAllocFromPoolAsync(out(), 20 * GiB, get.MemPoolCreate(at(HOST)), 0)") == 0
    assert cuda("cu.MemMap(GiB, MiB, 0, h, 0), cu.MemRelease(h), cu.MemUnmap(GiB, MiB)") == (0,) * 3
    assert cuda.free() == 9 * GiB


def test_a_pool_counts_what_it_keeps_once_and_yields_it_when_memory_runs_out(job, cuda):
    cycle = "cu.MemFreeAsync(get.MemAllocFromPoolAsync(8 * GiB, p, 0), 0) or cu.CtxSynchronize()"
    assert cuda(f"p = keeping_pool(); [{cycle} for _ in range(3)]") == [0] * 3
    assert (job.join().free(), job.really_allocated()) == (2 * GiB, 8 * GiB)
    assert cuda("cu.MemPoolTrimTo(p, 6 * GiB), info()[0]") == (0, 4 * GiB)
    assert cuda("cu.MemAlloc_v2(out(), 9 * GiB), info()[0]") == (0, GiB)
    assert job.really_allocated() == 9 * GiB


def test_what_another_stream_freed_into_a_pool_is_not_counted_on(job, cuda):
    cuda("p = keeping_pool(); a = get.MemAllocFromPoolAsync(8 * GiB, p, 0); None")
    again = "a = get.MemAllocFromPoolAsync(6 * GiB, p, 0); info()[0]"
    assert cuda(f"cu.MemFreeAsync(a, 0); {again}") == 2 * GiB
    # The pool is trimmed, and then charged in full before the driver is asked.
    assert cuda(f"cu.MemFreeAsync(a, get.StreamCreate(0)); {again}") == 4 * GiB
    assert job.really_allocated() == 6 * GiB


def test_a_pool_that_grows_by_more_than_fits_is_made_to_give_it_back(job, cuda):
    cuda("get.MemAlloc_v2(10 * GiB - 30 * MiB)")
    for _ in range(2):
        assert cuda("get.MemAllocFromPoolAsync(MiB, keeping_pool(), 0)") == OUT_OF_MEMORY
        assert (cuda.free(), job.really_allocated()) == (30 * MiB, 10 * GiB - 30 * MiB)


def test_a_destroyed_pool_counts_until_its_last_allocation_is_freed(job, cuda):
    cuda("p = keeping_pool(); a = [get.MemAllocFromPoolAsync(GiB, p, 0) for _ in range(2)]; None")
    assert cuda("cu.MemPoolDestroy(p), cu.MemFree_v2(a[0]), info()[0]") == (0, 0, 8 * GiB)
    assert cuda("get.MemAlloc_v2(9 * GiB)") == OUT_OF_MEMORY
    assert cuda("cu.MemFreeAsync(a[1], 0), info()[0]") == (0, 10 * GiB)
    assert job.really_allocated() == 0


def test_graphs_count_from_their_launch_by_their_peak_and_share_their_memory(job, cuda):
    cuda("make = lambda *steps: get.GraphInstantiateWithFlags(capture(*steps), 0); None")
    cuda("reusing, large = make(6 * GiB, None, 7 * GiB, None), make(6 * GiB, 5 * GiB); None")
    assert cuda.free() == 10 * GiB
    assert cuda("cu.GraphLaunch(reusing, 0), cu.GraphLaunch(make(5 * GiB), 0)") == (0, 0)
    assert (cuda.free(), job.really_allocated()) == (3 * GiB, 7 * GiB)
    for launch in ("GraphLaunch", "GraphLaunch_ptsz", "GraphUpload"):
        assert cuda(f"cu.{launch}(large, 0)") == 2
    uploading = "cu.GraphInstantiateWithParams(out(), capture({}), (ctypes.c_uint64 * 4)(2))"
    assert cuda(uploading.format("11 * GiB")) == 2
    assert (cuda(uploading.format("GiB")), job.really_allocated()) == (0, GiB)
    assert cuda("cu.GraphExecDestroy(reusing), cu.DeviceGraphMemTrim(0)") == (0, 0)
    assert job.join().free() == 10 * GiB


@pytest.mark.parametrize(
    "end",
    [
        "cu.DevicePrimaryCtxReset_v2(0)",
        "cu.DevicePrimaryCtxReset(0)",
        "cu.DevicePrimaryCtxRelease_v2(0)",
        "cu.DevicePrimaryCtxRelease(0)",
        "cu.CtxDestroy_v2(own)",
        "cu.CtxDestroy(own)",
        "cu.CtxDetach(own)",
    ],
)
def test_a_contexts_end_frees_its_own_memory_and_not_that_of_handles_or_pools(h100, end):
    job = Job(h100)
    cuda = job.first
    cuda("use(0); get.CtxCreate_v2(0, 0); get.MemAlloc_v2(GiB)")
    cuda("own = get.CtxCreate_v2(0, 0); None" if "own" in end else "cu.CtxPopCurrent_v2(out())")
    cuda("get.MemAlloc_v2(2 * GiB), get.ArrayCreate_v2(shape(GiB, 1))")
    cuda("get.MemCreate(GiB, at(), 0), get.MemAllocAsync(GiB, 0)")
    sibling = job.join()
    assert sibling.free() == 4 * GiB
    assert (cuda(end), sibling.free()) == (0, 7 * GiB)


def test_a_primary_context_that_has_another_user_keeps_its_memory(cuda):
    cuda("get.MemAlloc_v2(GiB), get.DevicePrimaryCtxRetain(0)")
    assert cuda("cu.DevicePrimaryCtxRelease_v2(0), info()[0]") == (0, 9 * GiB)


def test_sizes_near_two_to_the_64_are_refused_and_change_nothing(cuda):
    cuda("get.MemAlloc_v2(GiB + 1)")
    for size in (2**64 - 1, 2**64 - GiB, 2**64 - 2 * MiB, 2**63, 2**44, 2**32 * 8):
        for allocate in (
            "MemAlloc_v2(N)",
            "MemAllocManaged(N, 1)",
            "MemAllocPitch_v2(out(), N, 1, 4)",
            "MemAllocPitch_v2(out(), N, N, 4)",
            "Array3DCreate_v2(shape(N, N, 2))",
            "MipmappedArrayCreate(shape(N, 2, 2), 2**32 - 1)",
            "MemCreate(N, at(), 0)",
            "MemAllocAsync(N, 0)",
        ):
            assert cuda(f"N = {size}; get.{allocate}") == OUT_OF_MEMORY, (size, allocate)
        assert cuda("cu.GraphLaunch(get.GraphInstantiateWithFlags(capture(N, N), 0), 0)") == 2
    assert cuda.free() == 9 * GiB - 1


def test_wrong_calls_get_the_drivers_own_error_and_change_nothing(cuda):
    cuda("kept, a = [get.MemAlloc_v2(GiB) for _ in range(2)]; h = get.MemCreate(GiB, at(), 0); 0")
    assert cuda("cu.MemFree_v2(a), cu.MemRelease(h)") == (0, 0)
    for call in (
        "MemFree_v2(a)",
        "MemFree_v2(kept + 1)",
        "MemFree_v2(0)",
        "MemFreeAsync(a, 0)",
        "MemRelease(h)",
        "MemRelease(kept)",
        "MemUnmap(kept, 2**64 - 1)",
        "MemMap(GiB, GiB, 0, h, 0)",
        "ArrayDestroy(a)",
        "MemAlloc_v2(None, GiB)",
        "MemAlloc_v2(out(), 0)",
        "MemCreate(out(), GiB + 1, at(), 0)",
    ):
        assert cuda(f"cu.{call}, info()[0]") == (1, 9 * GiB), call
    assert cuda("get.MemCreate(GiB, at(DEVICE, 7), 0)") == "error 101"
    # Without a context both fail, and the allocation is still there to be freed.
    cuda("cu.CtxSetCurrent(0)")
    assert cuda("cu.MemAlloc_v2(out(), GiB), cu.MemFree_v2(kept)") == (201, 201)
    assert cuda("use(0); info()[0], cu.MemFree_v2(kept), info()[0]") == (9 * GiB, 0, 10 * GiB)
