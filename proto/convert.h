// core's value types as API messages, and back.
#pragma once

#include "core/device/record.h"
#include "core/grants/grant.h"
#include "core/schedule/refusal.h"
#include "gpuadmit/v1/admission.pb.h"
#include "gpuadmit/v1/record.pb.h"
#include "gpuadmit/v1/types.pb.h"

namespace gpuadmit {

v1::Idle to_api(const core::Idle& in);
v1::Use to_api(const Use& in);
v1::DeviceStatus to_api(const DeviceStatus& in);
v1::Ending to_api(const Ending& in);
v1::Refusal to_api(const Refusal& in);
v1::GpuBackendDeviceStartupRecord to_api(const core::Record& in);

Use from_api(const v1::Use& in);
DeviceStatus from_api(const v1::DeviceStatus& in);
Ending from_api(const v1::Ending& in);
Refusal from_api(const v1::Refusal& in);
core::Record from_api(const v1::GpuBackendDeviceStartupRecord& in);

// The fields in GPUADMIT_LATER_REQUEST_FIELDS, and no others.
v1::AcquireRequest later_fields_of(const core::Request& in);
void read_later_fields(const v1::AcquireRequest& in, core::Request& out);

}  // namespace gpuadmit
