// core's value types as API messages, and back.
#pragma once

#include "core/record.h"
#include "core/refusal.h"
#include "gpuadmit/v1/record.pb.h"
#include "gpuadmit/v1/types.pb.h"

// Copy an optional member into the message's field of the same name, and back.
#define GPUADMIT_PUT(message, from, field) \
  if ((from).field)                        \
  (message).set_##field(*(from).field)
#define GPUADMIT_GET(message, field) \
  ((message).has_##field() ? std::optional((message).field()) : std::nullopt)
// For lists of fields with the same name and type on both sides: each copies from `in` to `out`.
#define GPUADMIT_SET(field) out.set_##field(in.field);
#define GPUADMIT_SET_IF(field) GPUADMIT_PUT(out, in, field);
#define GPUADMIT_READ(field) out.field = in.field();
#define GPUADMIT_READ_IF(field) out.field = GPUADMIT_GET(in, field);

namespace gpuadmit {

v1::Use to_api(const Use& in);
v1::DeviceStatus to_api(const DeviceStatus& in);
v1::Refusal to_api(const Refusal& in);
v1::GpuBackendDeviceStartupRecord to_api(const core::Record& in);

Use from_api(const v1::Use& in);
DeviceStatus from_api(const v1::DeviceStatus& in);
Refusal from_api(const v1::Refusal& in);
core::Record from_api(const v1::GpuBackendDeviceStartupRecord& in);

}  // namespace gpuadmit
