#include "daemon/probe/cuda_driver.h"

#include <cuda.h>

#include <array>
#include <cstdio>
#include <optional>

#include "core/device/record.h"
#include "core/device/selector.h"
#include "os/library.h"

#define GPUADMIT_CUDA(...) GPUADMIT_CALL(library, CUDA_ERROR_NOT_FOUND, __VA_ARGS__)

namespace gpuadmit::probe {
namespace {

void describe(const os::Library& library, CUdevice device, CudaDevice& out) {
  // Both versions have one signature, and which of them a header declares varies.
  for (const char* name : {"cuDeviceGetUuid_v2", "cuDeviceGetUuid"}) {
    CUuuid uuid{};
    if (os::call_or<decltype(cuDeviceGetUuid)>(library.find(name), CUDA_ERROR_NOT_FOUND, &uuid,
                                               device) == CUDA_SUCCESS) {
      out.set_uuid(core::format_uuid(uuid.bytes));
      break;
    }
  }
  if (std::array<char, 64> text{};
      GPUADMIT_CUDA(cuDeviceGetPCIBusId, text.data(), 63, device) == CUDA_SUCCESS) {
    if (const auto address = core::normal_pci_address(text.data())) {
      out.set_pci_address(*address);
    }
  }
  if (std::size_t total = 0; GPUADMIT_CUDA(cuDeviceTotalMem, &total, device) == CUDA_SUCCESS &&
                             total > 0 && total <= core::kMaxDeviceBytes) {
    out.set_total_bytes(total);
  }
  const auto attribute = [&](CUdevice_attribute which) -> std::optional<unsigned> {
    int value = 0;
    if (GPUADMIT_CUDA(cuDeviceGetAttribute, &value, which, device) != CUDA_SUCCESS || value < 0) {
      return std::nullopt;
    }
    return static_cast<unsigned>(value);
  };
  const auto major = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
  const auto minor = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
  if (major && minor) {
    out.set_compute_capability(cat(*major, ".", *minor));
  }
  if (const auto count = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)) {
    out.set_sm_count(*count);
  }
  out.set_integrated(attribute(CU_DEVICE_ATTRIBUTE_INTEGRATED).value_or(0) != 0);
}

}  // namespace

Cuda ask_cuda() {
  Cuda answer;
  const auto opened = os::Library::open("libcuda.so.1");
  if (!opened) {
    answer.set_library_absent(true);
    answer.set_problem(opened.error().message);
    return answer;
  }
  const os::Library& library = *opened;
  int count = 0;
  CUresult result = GPUADMIT_CUDA(cuInit, 0U);
  if (result == CUDA_SUCCESS) {
    result = GPUADMIT_CUDA(cuDeviceGetCount, &count);
  }
  if (result != CUDA_SUCCESS) {
    answer.set_problem(cat("it failed to start, with error ", static_cast<int>(result)));
    return answer;
  }
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    if (CUdevice device = 0; GPUADMIT_CUDA(cuDeviceGet, &device, ordinal) == CUDA_SUCCESS) {
      CudaDevice& out = *answer.add_devices();
      out.set_ordinal(static_cast<unsigned>(ordinal));
      describe(library, device, out);
    }
  }
  return answer;
}

}  // namespace gpuadmit::probe
