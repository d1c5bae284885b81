// The two services that the kubelet calls.
#pragma once

#include "client/kubernetes/claims.h"

namespace gpuadmit::kubernetes {

// Serves until what it returns is destroyed.
Result<std::shared_ptr<void>> serve_kubelet(const Options& options, Claims& claims,
                                            std::function<void()> on_registered);

}  // namespace gpuadmit::kubernetes
