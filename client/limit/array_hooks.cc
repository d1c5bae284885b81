// Hooks for arrays. The driver does not tell their sizes, so those follow from their shapes.
#include "client/limit/allocations.h"

namespace gpuadmit::limit {
namespace {

// Formats are told by number, since every release of CUDA adds some. One that is not listed
// counts as the largest.
Bytes element_bytes(unsigned format, unsigned channels) {
  const auto is_within = [format](unsigned first, unsigned last) {
    return format >= first && format <= last;
  };
  if (is_within(0x91, 0x9e)) {
    return 1;  // compressed in blocks
  }
  const bool has_8_bits = format == CU_AD_FORMAT_UNSIGNED_INT8 ||
                          format == CU_AD_FORMAT_SIGNED_INT8 || format == CU_AD_FORMAT_NV12 ||
                          is_within(0xc0, 0xc2) || is_within(0xc6, 0xc8);
  const bool has_16_bits = format == CU_AD_FORMAT_UNSIGNED_INT16 ||
                           format == CU_AD_FORMAT_SIGNED_INT16 || format == CU_AD_FORMAT_HALF ||
                           is_within(0x9f, 0xcb);
  return Bytes{channels} * (has_8_bits ? 1 : has_16_bits ? 2 : 4);
}

template <class Shape>
Bytes bytes_of(const Shape* shape, unsigned levels) {
  if (shape == nullptr) {
    return 0;
  }
  Bytes depth = 1;
  unsigned flags = 0;
  if constexpr (requires { shape->Depth; }) {
    depth = shape->Depth;
    flags = shape->Flags;
  }
  if ((flags & (CUDA_ARRAY3D_SPARSE | CUDA_ARRAY3D_DEFERRED_MAPPING)) != 0) {
    return 0;  // its memory comes from cuMemCreate
  }
  const bool has_layers = (flags & (CUDA_ARRAY3D_LAYERED | CUDA_ARRAY3D_CUBEMAP)) != 0;
  Bytes total = 0;
  for (unsigned level = 0; level < std::clamp(levels, 1U, 64U); ++level) {
    Bytes bytes = element_bytes(shape->Format, shape->NumChannels);
    for (const Bytes side : {Bytes{shape->Width} >> level, Bytes{shape->Height} >> level,
                             has_layers ? depth : depth >> level}) {
      bytes = saturating_mul(bytes, std::max<Bytes>(side, 1));
    }
    total = saturating_add(total, bytes);
  }
  return total;
}

CUresult create_array(auto real, auto* array, const auto* shape, auto... levels) {
  return allocate_in_context(Kind::kArray, bytes_of(shape, (levels + ... + 0U)), array,
                             [&] { return real(array, shape, levels...); });
}

CUresult destroy_array(auto real, auto array) {
  Record* taken = take_each(Kind::kTiles, key_of(array), take(Kind::kArray, key_of(array)));
  return finish_freeing(taken, real(array));
}

}  // namespace

extern "C" {

CUresult cuArrayCreate_v2(CUarray* pHandle, const CUDA_ARRAY_DESCRIPTOR* pAllocateArray) {
  return create_array(GPUADMIT_REAL(cuArrayCreate_v2), pHandle, pAllocateArray);
}
CUresult cuArrayCreate(CUarray* pHandle, const CUDA_ARRAY_DESCRIPTOR_v1* pAllocateArray) {
  return create_array(GPUADMIT_REAL(cuArrayCreate), pHandle, pAllocateArray);
}
CUresult cuArray3DCreate_v2(CUarray* pHandle, const CUDA_ARRAY3D_DESCRIPTOR* pAllocateArray) {
  return create_array(GPUADMIT_REAL(cuArray3DCreate_v2), pHandle, pAllocateArray);
}
CUresult cuArray3DCreate(CUarray* pHandle, const CUDA_ARRAY3D_DESCRIPTOR_v1* pAllocateArray) {
  return create_array(GPUADMIT_REAL(cuArray3DCreate), pHandle, pAllocateArray);
}
CUresult cuMipmappedArrayCreate(CUmipmappedArray* pHandle,
                                const CUDA_ARRAY3D_DESCRIPTOR* pMipmappedArrayDesc,
                                unsigned numMipmapLevels) {
  return create_array(GPUADMIT_REAL(cuMipmappedArrayCreate), pHandle, pMipmappedArrayDesc,
                      numMipmapLevels);
}

CUresult cuArrayDestroy(CUarray hArray) {
  return destroy_array(GPUADMIT_REAL(cuArrayDestroy), hArray);
}
CUresult cuMipmappedArrayDestroy(CUmipmappedArray hMipmappedArray) {
  return destroy_array(GPUADMIT_REAL(cuMipmappedArrayDestroy), hMipmappedArray);
}

}  // extern "C"

}  // namespace gpuadmit::limit
