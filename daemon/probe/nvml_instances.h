// The instances of a GPU in MIG mode. The layout can change between any two calls, and NVML then
// gives an old handle a new meaning, so no handle is kept and each is checked after its use.
#pragma once

#include "daemon/probe/nvml_memory.h"

namespace gpuadmit::probe {

// Adds them to the GPU's description.
void describe_instances(const os::Library& nvml, nvmlDevice_t gpu, Opened& opened);
// Adds a reading for each that is still there.
void read_instances(const os::Library& nvml, nvmlDevice_t gpu, const Opened& opened,
                    LastUses& last_uses, Reading& reading);

}  // namespace gpuadmit::probe
