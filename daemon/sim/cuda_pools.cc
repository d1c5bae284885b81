// The stand-in libcuda.so.1: memory pools, and graphs that allocate.
#include <algorithm>
#include <deque>

#include "daemon/sim/cuda_session.h"

struct CUmemPoolHandle_st {
  CUdevice device = 0;
  bool is_on_host = false;
  bool is_destroyed = false;
  gpuadmit::Bytes reserved = 0;
  gpuadmit::Bytes used = 0;
  gpuadmit::Bytes threshold = 0;
};

struct CUgraphNode_st {
  CUgraphNodeType type{};
  CUDA_MEM_ALLOC_NODE_PARAMS allocation{};  // of a node that frees, the one that it frees
};

struct CUgraph_st {
  std::deque<CUgraphNode_st> nodes;
};

struct CUgraphExec_st {
  CUdevice device = 0;
  gpuadmit::Bytes most = 0;
};

namespace gpuadmit::sim {
namespace {

constexpr Bytes kPoolStep = 32 * kMiB;

struct Pools {
  std::deque<CUmemPoolHandle_st> all;
  std::map<CUdevice, CUmemoryPool> defaults;
  std::map<CUdevice, CUmemPoolHandle_st> of_graphs;
  std::map<CUdeviceptr, std::pair<CUmemoryPool, Bytes>> allocations;
  std::deque<CUgraph_st> graphs;
  std::deque<CUgraphExec_st> execs;
};

Pools& pools() { return lasting<Pools>(); }

CUresult reserve(CUmemPoolHandle_st& pool, Bytes least) {
  const Bytes bytes = round_up(least, kPoolStep);
  const CUresult result =
      pool.is_on_host ? CUDA_SUCCESS : resize(pool.device, pool.reserved, bytes);
  return result == CUDA_SUCCESS ? give(&pool.reserved, bytes) : result;
}

CUresult trim(CUmemPoolHandle_st& pool, Bytes keep) {
  return reserve(pool, std::min(pool.reserved, std::max(pool.used, keep)));
}

CUmemoryPool default_pool(CUdevice device) {
  CUmemoryPool& pool = pools().defaults[device];
  return pool != nullptr ? pool : pool = &pools().all.emplace_back(CUmemPoolHandle_st{device});
}

CUresult allocate(CUdeviceptr* address, Bytes bytes, CUmemoryPool pool, CUstream stream) {
  return with_stream(stream, [&](CUstream_st& own) {
    pool = pool != nullptr ? pool : default_pool(own.context->device);
    if (own.capture != nullptr) {
      CUDA_MEM_ALLOC_NODE_PARAMS node{.bytesize = bytes, .dptr = new_address(1)};
      node.poolProps.location = {CU_MEM_LOCATION_TYPE_DEVICE, pool->device};
      own.capture->nodes.push_back({CU_GRAPH_NODE_TYPE_MEM_ALLOC, node});
      return give(address, node.dptr);
    }
    if (reserve(*pool, std::max(pool->reserved, saturating_add(pool->used, bytes))) !=
        CUDA_SUCCESS) {
      return CUDA_ERROR_OUT_OF_MEMORY;
    }
    pool->used += bytes;
    *address = new_address(1);
    return give(&pools().allocations[*address], std::pair(pool, bytes));
  });
}

CUresult free_async(CUdeviceptr address, CUstream stream) {
  return with_stream(stream, [&](CUstream_st& own) {
    if (own.capture == nullptr) {
      return free_pooled(address) ? CUDA_SUCCESS : free_in(*own.context, address);
    }
    for (const CUgraphNode_st& node : own.capture->nodes) {
      if (node.allocation.dptr == address) {
        own.capture->nodes.push_back({CU_GRAPH_NODE_TYPE_MEM_FREE, node.allocation});
        return CUDA_SUCCESS;
      }
    }
    return CUDA_ERROR_INVALID_VALUE;
  });
}

CUresult instantiate(CUgraphExec* out, CUgraph graph) {
  return with_cuda([&] {
    CUgraphExec_st& exec = pools().execs.emplace_back();
    Bytes now = 0;
    for (const auto& [type, allocation] : graph->nodes) {
      now = type == CU_GRAPH_NODE_TYPE_MEM_ALLOC ? now + allocation.bytesize
                                                 : now - allocation.bytesize;
      exec = {allocation.poolProps.location.id, std::max(exec.most, now)};
    }
    return give(out, &exec);
  });
}

// Graphs share their memory, and it stays until it is trimmed.
CUresult upload(CUgraphExec exec) {
  return with_cuda([&] {
    CUmemPoolHandle_st& pool = pools().of_graphs[exec->device];
    pool.device = exec->device;
    return reserve(pool, std::max(pool.reserved, exec->most));
  });
}

}  // namespace

bool free_pooled(CUdeviceptr address) {
  const auto freed = pools().allocations.extract(address);
  if (freed) {
    const auto [pool, bytes] = freed.mapped();
    pool->used -= bytes;
    trim(*pool, pool->is_destroyed && pool->used == 0 ? 0 : kMaxBytes);
  }
  return !freed.empty();
}

void release_from_pools() {
  for (CUmemPoolHandle_st& pool : pools().all) {
    trim(pool, pool.is_destroyed ? kMaxBytes : pool.threshold);
  }
}

extern "C" {

CUresult cuDeviceGetDefaultMemPool(CUmemoryPool* pool_out, CUdevice dev) {
  return with_device(dev, [&](const Gpu&) { return give(pool_out, default_pool(dev)); });
}
CUresult cuDeviceGetMemPool(CUmemoryPool* pool, CUdevice dev) {
  return cuDeviceGetDefaultMemPool(pool, dev);
}

CUresult cuMemPoolCreate(CUmemoryPool* pool, const CUmemPoolProps* poolProps) {
  const CUmemLocation& at = poolProps->location;
  return with_cuda([&] {
    return give(pool, &pools().all.emplace_back(
                          CUmemPoolHandle_st{at.id, at.type != CU_MEM_LOCATION_TYPE_DEVICE}));
  });
}

CUresult cuMemPoolDestroy(CUmemoryPool pool) {
  return with_cuda([&] {
    pool->is_destroyed = true;
    return trim(*pool, pool->used == 0 ? 0 : kMaxBytes);
  });
}

CUresult cuMemPoolTrimTo(CUmemoryPool pool, std::size_t minBytesToKeep) {
  return with_cuda([&] { return trim(*pool, minBytesToKeep); });
}

CUresult cuMemPoolSetAttribute(CUmemoryPool pool, CUmemPool_attribute attr, void* value) {
  return attr == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
             ? give(&pool->threshold, *static_cast<cuuint64_t*>(value))
             : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemPoolGetAttribute(CUmemoryPool pool, CUmemPool_attribute attr, void* value) {
  return with_cuda([&] {
    if (pool->is_destroyed) {
      std::abort();  // the real one would read freed memory
    }
    return give(static_cast<cuuint64_t*>(value),
                attr == CU_MEMPOOL_ATTR_USED_MEM_CURRENT ? pool->used : pool->reserved);
  });
}

CUresult cuMemAllocAsync(CUdeviceptr* dptr, std::size_t bytesize, CUstream hStream) {
  return allocate(dptr, bytesize, nullptr, hStream);
}
CUresult cuMemAllocAsync_ptsz(CUdeviceptr* dptr, std::size_t bytesize, CUstream hStream) {
  return allocate(dptr, bytesize, nullptr, hStream);
}
CUresult cuMemAllocFromPoolAsync(CUdeviceptr* dptr, std::size_t bytesize, CUmemoryPool pool,
                                 CUstream hStream) {
  return allocate(dptr, bytesize, pool, hStream);
}
CUresult cuMemAllocFromPoolAsync_ptsz(CUdeviceptr* dptr, std::size_t bytesize, CUmemoryPool pool,
                                      CUstream hStream) {
  return allocate(dptr, bytesize, pool, hStream);
}
CUresult cuMemFreeAsync(CUdeviceptr dptr, CUstream hStream) { return free_async(dptr, hStream); }
CUresult cuMemFreeAsync_ptsz(CUdeviceptr dptr, CUstream hStream) {
  return free_async(dptr, hStream);
}

CUresult cuStreamBeginCapture_v2(CUstream hStream, CUstreamCaptureMode /*mode*/) {
  return with_stream(hStream, [](CUstream_st& stream) {
    return give(&stream.capture, &pools().graphs.emplace_back());
  });
}

CUresult cuStreamEndCapture(CUstream hStream, CUgraph* phGraph) {
  return with_stream(hStream, [&](CUstream_st& stream) {
    return give(phGraph, std::exchange(stream.capture, nullptr));
  });
}

CUresult cuStreamIsCapturing(CUstream hStream, CUstreamCaptureStatus* captureStatus) {
  return with_stream(hStream, [&](CUstream_st& stream) {
    return give(captureStatus, stream.capture == nullptr ? CU_STREAM_CAPTURE_STATUS_NONE
                                                         : CU_STREAM_CAPTURE_STATUS_ACTIVE);
  });
}

CUresult cuGraphGetNodes(CUgraph hGraph, CUgraphNode* nodes, std::size_t* numNodes) {
  for (std::size_t i = 0; nodes != nullptr && i < std::min(*numNodes, hGraph->nodes.size()); ++i) {
    nodes[i] = &hGraph->nodes[i];
  }
  return give(numNodes, hGraph->nodes.size());
}
CUresult cuGraphNodeGetType(CUgraphNode hNode, CUgraphNodeType* type) {
  return give(type, hNode->type);
}
CUresult cuGraphMemAllocNodeGetParams(CUgraphNode hNode, CUDA_MEM_ALLOC_NODE_PARAMS* params_out) {
  return give(params_out, hNode->allocation);
}
CUresult cuGraphMemFreeNodeGetParams(CUgraphNode hNode, CUdeviceptr* dptr_out) {
  return give(dptr_out, hNode->allocation.dptr);
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* phGraphExec, CUgraph hGraph,
                                     unsigned long long /*flags*/) {
  return instantiate(phGraphExec, hGraph);
}
CUresult cuGraphInstantiateWithParams(CUgraphExec* phGraphExec, CUgraph hGraph,
                                      CUDA_GRAPH_INSTANTIATE_PARAMS* instantiateParams) {
  const CUresult result = instantiate(phGraphExec, hGraph);
  const bool uploads = (instantiateParams->flags & CUDA_GRAPH_INSTANTIATE_FLAG_UPLOAD) != 0;
  return result == CUDA_SUCCESS && uploads ? upload(*phGraphExec) : result;
}
CUresult cuGraphUpload(CUgraphExec hGraph, CUstream /*hStream*/) { return upload(hGraph); }
CUresult cuGraphLaunch(CUgraphExec hGraph, CUstream /*hStream*/) { return upload(hGraph); }
CUresult cuGraphLaunch_ptsz(CUgraphExec hGraphExec, CUstream /*hStream*/) {
  return upload(hGraphExec);
}
CUresult cuGraphExecDestroy(CUgraphExec /*hGraphExec*/) { return CUDA_SUCCESS; }

CUresult cuDeviceGraphMemTrim(CUdevice device) {
  return with_cuda([&] { return trim(pools().of_graphs[device], 0); });
}
CUresult cuDeviceGetGraphMemAttribute(CUdevice device, CUgraphMem_attribute /*attr*/, void* value) {
  return with_cuda(
      [&] { return give(static_cast<cuuint64_t*>(value), pools().of_graphs[device].reserved); });
}

}  // extern "C"

}  // namespace gpuadmit::sim
