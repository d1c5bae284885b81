// The files in a claim's folder by which its containers are held to its size.
#pragma once

#include "client/kubernetes/objects.h"

namespace gpuadmit::kubernetes {

// Makes those that are missing, and adds their mounts and their variable to `edits`.
Status make_limit_files(const std::string& folder, const ClaimRecord& record,
                        CdiSpec::Edits& edits);
// Sets the limit, and mends what a container may have damaged. Returns whether a process has
// started CUDA under it.
Result<bool> write_limit(const std::string& folder, const ClaimRecord& record, Bytes limit);

struct Counts {
  std::uint64_t raises = 0;
  std::vector<Bytes> used;  // for each part of the claim
};
Result<Counts> read_counts(const std::string& folder, const ClaimRecord& record);

}  // namespace gpuadmit::kubernetes
