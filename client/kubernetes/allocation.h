// Reads what the scheduler has allocated to a claim. It has no I/O.
#pragma once

#include "client/kubernetes/offers.h"

namespace gpuadmit::kubernetes {

// Whether it has a GPU of this node, and a pod.
bool is_in_use(const Claim& claim, const std::string& node);
bool has_same_devices(const Claim& claim, const ClaimRecord& record);
// Adds to `record` all that its uid and name do not say.
Status read_allocation(const Claim& claim, const std::vector<GpuRecord>& gpus, ClaimRecord& record);
// Earlier pods stay while there is room, since one that was deleted by force may still be running.
void add_pods(const Claim& claim, ClaimRecord& record);

}  // namespace gpuadmit::kubernetes
