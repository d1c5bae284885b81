// Hooks for graphs with allocation nodes, whose memory is taken when they are uploaded or launched.
#include "client/limit/allocations.h"
#include "client/limit/pools.h"

namespace gpuadmit::limit {
namespace {

// Until there is one, a launch goes straight to the driver.
std::atomic<bool> has_allocating_graphs = false;

// The most that a graph has allocated at once on each GPU, if its nodes run in their listed order.
class GraphPeaks {
 public:
  ~GraphPeaks() { forget(live_); }

  CUresult add(CUgraph graph) {
    std::size_t count = 0;
    GPUADMIT_CUDA_TRY(GPUADMIT_REAL(cuGraphGetNodes)(graph, nullptr, &count));
    auto* nodes = static_cast<CUgraphNode*>(std::calloc(count + 1, sizeof(void*)));
    CUresult result = nodes == nullptr ? CUDA_ERROR_OUT_OF_MEMORY
                      : count == 0     ? CUDA_SUCCESS
                                       : GPUADMIT_REAL(cuGraphGetNodes)(graph, nodes, &count);
    for (std::size_t i = 0; i < count && result == CUDA_SUCCESS; ++i) {
      result = add(nodes[i]);
    }
    std::free(nodes);
    return result;
  }

  void remember_for(CUgraphExec exec) const {
    for (const Need& need : needs_) {
      Pool* pool = need.most == 0 ? nullptr : pool_for(nullptr, need.place);
      if (auto* record = pool == nullptr ? nullptr : make<Record>(Kind::kGraph, key_of(exec))) {
        record->pool = pool;
        record->length = need.most;
        remember(record);
        has_allocating_graphs = true;
      }
    }
  }

 private:
  struct Need {
    Place place;
    Bytes now = 0;
    Bytes most = 0;
  };

  CUresult add(CUgraphNode node) {
    CUgraphNodeType type{};
    GPUADMIT_CUDA_TRY(GPUADMIT_REAL(cuGraphNodeGetType)(node, &type));
    if (CUgraph child = nullptr; type == CU_GRAPH_NODE_TYPE_GRAPH) {
      GPUADMIT_CUDA_TRY(GPUADMIT_REAL(cuGraphChildGraphNodeGetGraph)(node, &child));
      return add(child);
    }
    return type == CU_GRAPH_NODE_TYPE_MEM_ALLOC  ? add_allocation(node)
           : type == CU_GRAPH_NODE_TYPE_MEM_FREE ? add_free(node)
                                                 : CUDA_SUCCESS;
  }

  CUresult add_allocation(CUgraphNode node) {
    CUDA_MEM_ALLOC_NODE_PARAMS about{};
    GPUADMIT_CUDA_TRY(GPUADMIT_REAL(cuGraphMemAllocNodeGetParams)(node, &about));
    if (is_on_host(about.poolProps.location)) {
      return CUDA_SUCCESS;
    }
    Place place;
    GPUADMIT_CUDA_TRY(place_of_location(about.poolProps.location, place));
    Need& need = needs_[place.gpu];
    need.place = place;
    need.now = saturating_add(need.now, about.bytesize);
    need.most = std::max(need.most, need.now);
    if (auto* record = make<Record>(Kind::kAddress, key_of(about.dptr), place.gpu)) {
      record->length = about.bytesize;
      record->next = std::exchange(live_, record);
    }
    return CUDA_SUCCESS;
  }

  CUresult add_free(CUgraphNode node) {
    CUdeviceptr address = 0;
    GPUADMIT_CUDA_TRY(GPUADMIT_REAL(cuGraphMemFreeNodeGetParams)(node, &address));
    Record** link = &live_;
    while (*link != nullptr && (*link)->key != address) {
      link = &(*link)->next;
    }
    if (Record* freed = *link) {
      needs_[freed->gpu].now -= freed->length;
      *link = freed->next;
      std::free(freed);
    }
    return CUDA_SUCCESS;
  }

  std::array<Need, kUngranted + 1> needs_{};
  Record* live_ = nullptr;
};

CUresult instantiate(auto real, CUgraphExec* exec, CUgraph graph, auto... rest) {
  if (!is_limited()) {
    return real(exec, graph, rest...);
  }
  GraphPeaks peaks;
  GPUADMIT_CUDA_TRY(peaks.add(graph));
  GPUADMIT_CUDA_TRY(real(exec, graph, rest...));
  forget(take_each(Kind::kGraph, key_of(*exec)));  // of one that ended with its context
  peaks.remember_for(*exec);
  return CUDA_SUCCESS;
}

CUresult upload_for(const Draw& draw) {
  return GPUADMIT_REAL(cuGraphUpload)(static_cast<CUgraphExec>(draw.source), draw.stream);
}

// An upload takes the memory without running the graph, and so can still be undone.
CUresult with_memory(auto real, CUgraphExec exec, CUstream stream, CUstream explicit_stream) {
  for (Record* need = nullptr;
       has_allocating_graphs && (need = find(Kind::kGraph, key_of(exec), need)) != nullptr;) {
    GPUADMIT_CUDA_TRY(draw_from(
        *need->pool, {need->length, explicit_stream, upload_for, nullptr, nullptr, exec}));
  }
  return real(exec, stream);
}

CUresult instantiate_with(auto real, CUgraphExec* exec, CUgraph graph,
                          CUDA_GRAPH_INSTANTIATE_PARAMS* given, auto upload) {
  constexpr cuuint64_t kUpload = CUDA_GRAPH_INSTANTIATE_FLAG_UPLOAD;
  if (given == nullptr || (given->flags & kUpload) == 0) {
    return instantiate(real, exec, graph, given);
  }
  given->flags &= ~kUpload;
  CUresult result = instantiate(real, exec, graph, given);
  given->flags |= kUpload;
  if (result == CUDA_SUCCESS) {
    result = upload(*exec, given->hUploadStream);
    if (result != CUDA_SUCCESS) {
      cuGraphExecDestroy(*exec);
      given->result_out = CUDA_GRAPH_INSTANTIATE_ERROR;
    }
  }
  return result;
}

}  // namespace

extern "C" {

CUresult cuGraphInstantiate(CUgraphExec* phGraphExec, CUgraph hGraph, CUgraphNode* phErrorNode,
                            char* logBuffer, std::size_t bufferSize) {
  return instantiate(GPUADMIT_REAL(cuGraphInstantiate), phGraphExec, hGraph, phErrorNode, logBuffer,
                     bufferSize);
}
CUresult cuGraphInstantiate_v2(CUgraphExec* phGraphExec, CUgraph hGraph, CUgraphNode* phErrorNode,
                               char* logBuffer, std::size_t bufferSize) {
  return instantiate(GPUADMIT_REAL(cuGraphInstantiate_v2), phGraphExec, hGraph, phErrorNode,
                     logBuffer, bufferSize);
}
CUresult cuGraphInstantiateWithFlags(CUgraphExec* phGraphExec, CUgraph hGraph,
                                     unsigned long long flags) {
  return instantiate(GPUADMIT_REAL(cuGraphInstantiateWithFlags), phGraphExec, hGraph, flags);
}
CUresult cuGraphInstantiateWithParams(CUgraphExec* phGraphExec, CUgraph hGraph,
                                      CUDA_GRAPH_INSTANTIATE_PARAMS* instantiateParams) {
  return instantiate_with(GPUADMIT_REAL(cuGraphInstantiateWithParams), phGraphExec, hGraph,
                          instantiateParams, cuGraphUpload);
}
CUresult cuGraphInstantiateWithParams_ptsz(CUgraphExec* phGraphExec, CUgraph hGraph,
                                           CUDA_GRAPH_INSTANTIATE_PARAMS* instantiateParams) {
  return instantiate_with(GPUADMIT_REAL(cuGraphInstantiateWithParams_ptsz), phGraphExec, hGraph,
                          instantiateParams, cuGraphUpload_ptsz);
}

CUresult cuGraphUpload(CUgraphExec hGraph, CUstream hStream) {
  return with_memory(GPUADMIT_REAL(cuGraphUpload), hGraph, hStream, hStream);
}
CUresult cuGraphUpload_ptsz(CUgraphExec hGraphExec, CUstream hStream) {
  return with_memory(GPUADMIT_REAL(cuGraphUpload_ptsz), hGraphExec, hStream, per_thread(hStream));
}
CUresult cuGraphLaunch(CUgraphExec hGraph, CUstream hStream) {
  return with_memory(GPUADMIT_REAL(cuGraphLaunch), hGraph, hStream, hStream);
}
CUresult cuGraphLaunch_ptsz(CUgraphExec hGraphExec, CUstream hStream) {
  return with_memory(GPUADMIT_REAL(cuGraphLaunch_ptsz), hGraphExec, hStream, per_thread(hStream));
}

CUresult cuGraphExecDestroy(CUgraphExec hGraphExec) {
  Record* taken = take_each(Kind::kGraph, key_of(hGraphExec));
  return finish_freeing(taken, GPUADMIT_REAL(cuGraphExecDestroy)(hGraphExec));
}

}  // extern "C"

}  // namespace gpuadmit::limit
