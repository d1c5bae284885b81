// A CUDA program that knows nothing of gpuadmit, for the quickstart and the GPU check:
//
//   gpuadmit run --mem 8GiB -- cuda-worker {bytes}
//
// It opens the driver at run time, so it builds without one and runs on the simulated machine too.
#include <cuda.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <iostream>
#include <limits>

#include "core/base/check.h"
#include "core/base/units.h"
#include "core/device/selector.h"
#include "os/library.h"

#define GPUADMIT_CUDA(function, ...) \
  GPUADMIT_TRY(                      \
      outcome(cuda, #function,       \
              GPUADMIT_CALL(cuda, CUDA_ERROR_NOT_FOUND, function __VA_OPT__(, ) __VA_ARGS__)))

namespace gpuadmit {
namespace {

Status outcome(const os::Library& cuda, const char* function, CUresult result) {
  if (result == CUDA_SUCCESS) {
    return Done{};
  }
  const char* name = nullptr;
  GPUADMIT_CALL(cuda, CUDA_ERROR_NOT_FOUND, cuGetErrorName, result, &name);
  return failure(ErrorCode::kInternal, function, " failed with error ", static_cast<int>(result),
                 name == nullptr ? "" : cat(", ", name));
}

Result<std::string> uuid_of(const os::Library& cuda, CUdevice device) {
  CUuuid uuid{};
  // Headers before CUDA 13 do not map the plain name to this one.
  GPUADMIT_CUDA(cuDeviceGetUuid_v2, &uuid, device);
  return core::format_uuid(uuid.bytes);
}

Status list_devices(const os::Library& cuda) {
  int count = 0;
  GPUADMIT_CUDA(cuDeviceGetCount, &count);
  std::cout << "ordinal,uuid,total_bytes,major,minor,sm_count,integrated\n";
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    CUdevice device = 0;
    std::size_t total = 0;
    GPUADMIT_CUDA(cuDeviceGet, &device, ordinal);
    GPUADMIT_CUDA(cuDeviceTotalMem, &total, device);
    GPUADMIT_ASSIGN(const std::string uuid, uuid_of(cuda, device));
    std::cout << ordinal << ',' << uuid << ',' << total;
    for (const CUdevice_attribute attribute :
         {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
          CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
          CU_DEVICE_ATTRIBUTE_INTEGRATED}) {
      int value = 0;
      GPUADMIT_CUDA(cuDeviceGetAttribute, &value, attribute, device);
      std::cout << ',' << value;
    }
    std::cout << '\n';
  }
  return Done{};
}

// Every byte is written, so that the driver cannot put off finding it.
Status allocate_piece(const os::Library& cuda, Bytes size) {
  CUdeviceptr address = 0;
  GPUADMIT_CUDA(cuMemAlloc, &address, size);
  GPUADMIT_CUDA(cuMemsetD8, address, std::uint8_t{0xa5}, size);
  GPUADMIT_CUDA(cuCtxSynchronize);
  return Done{};
}

Status hold(const os::Library& cuda, Bytes wanted) {
  constexpr Bytes kPiece = 256 * kMiB;
  CUdevice device = 0;
  CUcontext context = nullptr;
  GPUADMIT_CUDA(cuDeviceGet, &device, 0);
  GPUADMIT_ASSIGN(const std::string uuid, uuid_of(cuda, device));
  GPUADMIT_CUDA(cuDevicePrimaryCtxRetain, &context, device);
  GPUADMIT_CUDA(cuCtxSetCurrent, context);
  for (Bytes held = 0; held < wanted; held += std::min(kPiece, wanted - held)) {
    if (const Status done = allocate_piece(cuda, std::min(kPiece, wanted - held)); !done) {
      return failure(ErrorCode::kInternal, done.error().message, ", after ", held, " of ", wanted,
                     " bytes");
    }
  }
  std::cout << "allocated " << wanted << " bytes on " << uuid << std::endl;
  std::cin.ignore(std::numeric_limits<std::streamsize>::max());
  return Done{};
}

Status work(std::string_view word) {
  GPUADMIT_ASSIGN(const Bytes size, word == "--list" ? Result<Bytes>(Bytes{0}) : parse_size(word));
  GPUADMIT_ASSIGN(const os::Library cuda, os::Library::open("libcuda.so.1"));
  GPUADMIT_CUDA(cuInit, 0U);
  return word == "--list" ? list_devices(cuda) : hold(cuda, size);
}

}  // namespace
}  // namespace gpuadmit

int main(int argc, char** argv) {
  if (argc != 2 || std::string_view(argv[1]) == "--help") {
    std::cerr << "Usage: cuda-worker SIZE     holds SIZE on its first GPU until its input ends\n"
                 "       cuda-worker --list   prints what CUDA says of each GPU, as CSV\n";
    return 2;
  }
  const gpuadmit::Status done = gpuadmit::work(argv[1]);
  if (!done) {
    std::cerr << "cuda-worker: " << done.error().message << '\n';
  }
  return done ? 0 : 1;
}
