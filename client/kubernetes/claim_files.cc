#include "client/kubernetes/claim_files.h"

#include <sys/stat.h>

#include <filesystem>

#include "client/cli/engines/size_setting.h"
#include "client/cli/run/variables.h"
#include "client/kubernetes/limit_files.h"
#include "os/files.h"

namespace gpuadmit::kubernetes {
namespace {

constexpr std::string_view kCdiPrefix = "gpuadmit-claim_";
const char* const kRecord = "/claim.json";

Status write_if_changed(const std::string& path, const std::string& text) {
  const Result<std::string> old = os::read_file(path);
  return old && *old == text ? Done{} : os::write_durably(path, text);
}

Status remove_path(const std::string& path) {
  std::error_code error;
  std::filesystem::remove_all(path, error);
  return error ? os::system_error(cat("cannot remove ", path), error.value()) : Status(Done{});
}

// The claim's grants as one, like a grant of several GPUs.
void add_variables(const Grants& grants, bool enforce, CdiSpec::Edits& edits) {
  v1::Grant whole;
  whole.set_bytes(least_size(grants));
  std::vector<cli::GrantedGpu> gpus;
  for (const v1::Grant& grant : grants) {
    whole.set_id(cat(whole.id(), whole.id().empty() ? "" : ",", grant.id()));
    *whole.add_devices() = grant.devices(0);
    gpus.push_back({whole.bytes(), enforce ? whole.bytes() : grant.devices(0).visible_bytes()});
  }
  const std::string fraction = setting_value(cli::SizeSetting::kShareOfTotal, gpus);
  for (const auto& [name, value] : cli::variables_of(whole, fraction)) {
    edits.add_env(cat(name, "=", value));
  }
}

}  // namespace

ClaimFiles::ClaimFiles(const Options& options)
    : claims_dir_(options.own_dir() + "/claims"), cdi_dir_(options.cdi_dir) {}

std::string ClaimFiles::folder(const std::string& uid) const { return cat(claims_dir_, "/", uid); }

std::string ClaimFiles::cdi_file(const std::string& uid) const {
  return cat(cdi_dir_, "/", kCdiPrefix, uid, ".json");
}

Status ClaimFiles::make_folders() const {
  GPUADMIT_TRY(os::make_directories(cdi_dir_));
  GPUADMIT_TRY(os::make_directories(claims_dir_));
  return chmod(claims_dir_.c_str(), 0700) == 0 ? Status(Done{}) : os::system_error(claims_dir_);
}

Result<std::set<std::string>> ClaimFiles::uids() const {
  GPUADMIT_TRY(make_folders());
  GPUADMIT_ASSIGN(const auto folders, os::list_directory(claims_dir_));
  GPUADMIT_ASSIGN(const auto specs, os::list_directory(cdi_dir_));
  std::set<std::string> found(folders.begin(), folders.end());
  for (const std::string& name : specs) {
    if (name.starts_with(kCdiPrefix)) {
      found.insert(name.substr(kCdiPrefix.size(), name.find('.') - kCdiPrefix.size()));
    }
  }
  std::erase_if(found, [](const std::string& name) { return !is_uid(name); });
  return found;
}

Result<ClaimRecord> ClaimFiles::load(const std::string& uid) const {
  const std::string path = folder(uid) + kRecord;
  GPUADMIT_ASSIGN(const std::string text, os::read_file(path));
  Result<ClaimRecord> record = from_json<ClaimRecord>(text);
  if (!record || record->uid() != uid || record->parts().empty() || record->pods().empty()) {
    return invalid(path, " is damaged");
  }
  return record;
}

Status ClaimFiles::store(const ClaimRecord& record) const {
  GPUADMIT_TRY(make_folders());
  GPUADMIT_TRY(os::make_directories(folder(record.uid())));
  return write_if_changed(folder(record.uid()) + kRecord, to_json(record));
}

Status ClaimFiles::write_cdi(const ClaimRecord& record, const Grants& grants) const {
  CdiSpec spec;
  spec.set_cdi_version("0.6.0");
  spec.set_kind(kClaimKind);
  CdiSpec::Device& device = *spec.add_devices();
  device.set_name(record.uid());
  CdiSpec::Edits& edits = *device.mutable_container_edits();
  add_variables(grants, record.enforce(), edits);
  if (record.enforce()) {
    GPUADMIT_TRY(make_limit_files(folder(record.uid()), record, edits));
  }
  return write_if_changed(cdi_file(record.uid()), to_json(spec));
}

// A crash may have left the draft of write_durably().
Status ClaimFiles::remove_cdi(const std::string& uid) const {
  GPUADMIT_TRY(remove_path(cdi_file(uid) + ".new"));
  return remove_path(cdi_file(uid));
}

Status ClaimFiles::remove(const std::string& uid) const {
  GPUADMIT_TRY(remove_cdi(uid));
  return remove_path(folder(uid));
}

}  // namespace gpuadmit::kubernetes
