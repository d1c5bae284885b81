// usage.db, in the state directory. It is apart from the state, so that no grant waits for it, and
// so that the daemon serves even if it is damaged.
#pragma once

#include <map>

#include "daemon/store/database.h"
#include "daemon/usage/hours.h"
#include "daemon/usage/peaks.h"

namespace gpuadmit::usage {

// Those in which nothing happened have no row. A bound on their age would let one wrong date erase
// them all.
inline constexpr std::int64_t kHoursKept = std::int64_t{400} * 24;

std::string usage_path(const std::string& directory);
// Names the file, and for damage says how to go on.
Error explain(const std::string& path, const Error& error);

// What has changed since the last time.
struct Update {
  Hours hours;
  std::vector<store::Row> peaks;
  Checkpoint checkpoint;
};

// For one thread at a time.
class UsageFile {
 public:
  explicit UsageFile(std::string path) : path_(std::move(path)) {}

  // Nothing is read where there is no file yet.
  Status load(Checkpoint& checkpoint, PeakHistory& peaks);
  // All or nothing. What could not be written goes with the next update.
  Status write(const Update& update);

 private:
  Status open();
  Status write_waiting(const Checkpoint& checkpoint);

  const std::string path_;
  std::optional<store::Database> database_;
  Hours hours_;
  std::map<std::int64_t, store::Row> peaks_;
};

}  // namespace gpuadmit::usage
