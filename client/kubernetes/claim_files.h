// A prepared claim's files: a folder with its record, and the CDI file that its containers get.
#pragma once

#include <set>

#include "client/kubernetes/claim_grants.h"
#include "client/kubernetes/options.h"

namespace gpuadmit::kubernetes {

inline constexpr const char* kClaimKind = "gpuadmit/claim";

class ClaimFiles {
 public:
  explicit ClaimFiles(const Options& options);

  [[nodiscard]] Status make_folders() const;
  // Of the claims that have a folder or a CDI file.
  [[nodiscard]] Result<std::set<std::string>> uids() const;
  [[nodiscard]] std::string folder(const std::string& uid) const;
  [[nodiscard]] Result<ClaimRecord> load(const std::string& uid) const;
  [[nodiscard]] Status store(const ClaimRecord& record) const;
  // A container of the claim can start only between these two.
  [[nodiscard]] Status write_cdi(const ClaimRecord& record, const Grants& grants) const;
  [[nodiscard]] Status remove_cdi(const std::string& uid) const;
  [[nodiscard]] Status remove(const std::string& uid) const;

 private:
  [[nodiscard]] std::string cdi_file(const std::string& uid) const;

  const std::string claims_dir_;
  const std::string cdi_dir_;
};

}  // namespace gpuadmit::kubernetes
