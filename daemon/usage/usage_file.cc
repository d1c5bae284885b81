#include "daemon/usage/usage_file.h"

#include <unistd.h>

#include "core/base/check.h"
#include "os/files.h"

namespace gpuadmit::usage {

using store::Database;
using store::Table;

std::string usage_path(const std::string& directory) { return directory + "/usage.db"; }

Error explain(const std::string& path, const Error& error) {
  const bool is_damaged = error.code == ErrorCode::kInvalidArgument;
  return failure(ErrorCode::kFailedPrecondition, printable(path),
                 is_damaged ? " is damaged: " : ": ", error.message,
                 is_damaged ? ". Move it away, and the daemon begins a new one" : "");
}

Status UsageFile::open() {
  if (!os::exists(path_)) {
    database_.reset();
    for (const char* suffix : store::kSuffixes) {
      unlink((path_ + suffix).c_str());
    }
    GPUADMIT_TRY(Database::create(path_, store::kUsageSchema, {}));
  }
  if (!database_) {
    GPUADMIT_ASSIGN(database_,
                    Database::open(path_, Database::Mode::kReadWrite, store::kUsageSchema));
  }
  return Done{};
}

Status UsageFile::load(Checkpoint& checkpoint, PeakHistory& peaks) {
  if (!os::exists(path_)) {
    return Done{};
  }
  Status read = open();
  if (read) {
    read = store::scan_as<Checkpoint>(database_.value(), Table::kCheckpoint, -1,
                                      [&](std::int64_t /*key*/, const Checkpoint& row) {
                                        checkpoint = row;
                                        return true;
                                      });
  }
  if (read) {
    read = store::scan_as<Peaks>(database_.value(), Table::kPeaks, -1,
                                 [&](std::int64_t key, const Peaks& row) {
                                   peaks.restore(key, row);
                                   return true;
                                 });
  }
  return read ? read : explain(path_, read.error());
}

// An hour is added to, and not replaced, since it comes again when the clock is set back.
Status UsageFile::write_waiting(const Checkpoint& checkpoint) {
  GPUADMIT_TRY(open());
  Database& database = database_.value();
  std::vector<store::Row> rows = {{Table::kCheckpoint, 0, checkpoint.SerializeAsString()}};
  bool has_new_hour = false;
  for (const auto& waiting : hours_) {
    const std::int64_t hour = waiting.first;
    HourSums sums;
    bool is_new = true;
    GPUADMIT_TRY(store::scan_as<Hour>(database, Table::kHours, hour - 1,
                                      [&](std::int64_t key, const Hour& stored) {
                                        is_new = key != hour;
                                        sums.add(is_new ? Hour::default_instance() : stored);
                                        return false;
                                      }));
    sums.add(waiting.second.row());
    rows.push_back({Table::kHours, hour, sums.row().SerializeAsString()});
    has_new_hour = has_new_hour || is_new;
  }
  std::vector<const store::Row*> all;
  all.reserve(rows.size() + peaks_.size());
  for (const store::Row& row : rows) {
    all.push_back(&row);
  }
  for (const auto& [key, row] : peaks_) {
    all.push_back(&row);
  }
  GPUADMIT_TRY(database.write(all, false));
  database.trust();
  hours_.clear();
  peaks_.clear();
  // A checkpoint is also what brings the log to the disk, so a power cut loses at most an hour.
  if (has_new_hour || database.log_is_long()) {
    std::ignore = database.keep_last(Table::kHours, kHoursKept);
    database.checkpoint();
  }
  return Done{};
}

Status UsageFile::write(const Update& update) {
  for (const auto& [hour, sums] : update.hours) {
    hours_[hour].add(sums.row());
  }
  while (std::ssize(hours_) > kHoursKept) {
    hours_.erase(hours_.begin());
  }
  for (const store::Row& row : update.peaks) {
    peaks_.insert_or_assign(row.key, row);
  }
  const Status written = write_waiting(update.checkpoint);
  if (!written) {
    database_.reset();
  }
  return written ? written : explain(path_, written.error());
}

}  // namespace gpuadmit::usage
