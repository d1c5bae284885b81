// This process's bytes on each GPU of the grant, kept within the holder's limit.
#pragma once

#include "client/limit/driver.h"

namespace gpuadmit::limit {

struct Size {
  Bytes bytes = 0;
  Bytes padding = 0;  // that the driver adds
};

// Takes a slot in the counter file, which shows the grant as enforced.
void attach();

// Nothing fits where the GPU is not granted, or the counter file is out of reach.
bool charge(std::size_t gpu, Size size);
// For what the driver has taken already, beyond a charge that succeeded.
void overcharge(std::size_t gpu, Bytes bytes);
void uncharge(std::size_t gpu, Size size);
// Says why on stderr, the first time, and returns the driver's own status for it.
CUresult refuse(std::size_t gpu, Bytes wanted);

struct Room {
  Bytes total = 0;
  Bytes free = 0;
};
Room room_on(std::size_t gpu);

void reset_account_in_child();

}  // namespace gpuadmit::limit
