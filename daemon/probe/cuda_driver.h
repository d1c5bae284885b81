// Everything that is asked of CUDA. It makes no context, so it takes no GPU memory.
#pragma once

#include "daemon/probe/probe.pb.h"

namespace gpuadmit::probe {

Cuda ask_cuda();

}  // namespace gpuadmit::probe
