// NVML's own header, with every version of each function declared under its own name.
#pragma once

#define NVML_NO_UNVERSIONED_FUNC_DEFS
#include <nvml.h>

// In the headers of CUDA 12.7 and later.
#ifndef NVML_FI_DEV_GET_GPU_RECOVERY_ACTION
#define NVML_FI_DEV_GET_GPU_RECOVERY_ACTION 230
#endif

// Not NVML's. A library that exports this brings its own MemTotal and MemAvailable, as the
// simulated machine's does.
extern "C" bool gpuadmitHostMemory(unsigned long long* total, unsigned long long* available);
