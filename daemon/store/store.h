// The state directory: its lock, its database, its generations file and its reserved room.
#pragma once

#include <atomic>
#include <map>
#include <string>
#include <thread>

#include "daemon/store/rows.h"
#include "os/files.h"

namespace gpuadmit::store {

std::string database_path(const std::string& directory);
// Says what is wrong with the directory's database, and for damage, how to start afresh.
Error explain(const std::string& directory, const Error& error);

// Old rows are erased this many at a time, which costs far less than one with each commit, and
// keeps the calls that pay for it out of the 99th percentile.
inline constexpr std::int64_t kRowsPerErasure = 2048;

enum class Urgency {
  kLater,    // with the next commit that is made for another reason
  kSoon,     // at the end of this batch
  kDurable,  // the same, with an fsync, and in the reserved room if the disk is full
};

class Store {
 public:
  // Makes the directory and the database where both are new. Damage changes nothing.
  static Result<std::unique_ptr<Store>> open(const std::string& directory, State& state);
  // Moves the database aside and makes an empty one with the same generations. Says what it did.
  static Result<std::string> start_afresh(const std::string& directory);

  // Rows wait here until a commit succeeds. A later one replaces an earlier one with its key.
  void put(Row row, Urgency urgency = Urgency::kSoon);
  // The file is written after the next commit.
  void put(Generations generations) { generations_ = std::move(generations); }
  // Writes what waits, in one transaction with `extra`, which is dropped if that fails. If it
  // needed the reserved room it succeeds, but leaves the events waiting and problem() set.
  Status commit(const std::vector<Row>& extra = {}, Urgency urgency = Urgency::kSoon);
  void forget_events_up_to(std::int64_t key);

  // Starts a checkpoint on another thread, which calls `on_done` at its end. Shortly before one is
  // due it starts to copy the log, for which no commit waits.
  void checkpoint_if_due(std::function<void()> on_done);
  // While this is true, a commit would first wait for the checkpoint.
  [[nodiscard]] bool checkpointing() const { return checkpointing_; }

  // After a failure only a durable row makes a commit due, so that other calls stay quick.
  [[nodiscard]] bool commit_is_due() const { return commit_is_due_; }
  [[nodiscard]] bool has_durable_rows() const { return has_durable_rows_; }
  [[nodiscard]] std::size_t waiting() const { return waiting_.size(); }
  [[nodiscard]] const std::string& directory() const { return directory_; }
  // Why the last commit failed, or empty.
  [[nodiscard]] const std::string& problem() const { return problem_; }

 private:
  Store(std::string directory, os::Fd lock, os::Fd reserve, Database database)
      : directory_(std::move(directory)),
        lock_(std::move(lock)),
        reserve_(std::move(reserve)),
        database_(std::move(database)) {}
  Database& database();
  Status write(const std::vector<Row>& extra, bool durable, bool with_events);
  void release_reserve();
  void fill_reserve();

  std::string directory_;
  os::Fd lock_;
  os::Fd reserve_;  // a file that only takes up room
  off_t reserved_bytes_ = 0;
  Database database_;
  std::map<std::pair<Table, std::int64_t>, Row> waiting_;
  bool commit_is_due_ = false;
  bool has_durable_rows_ = false;
  std::optional<Generations> generations_;
  std::string problem_;
  std::atomic<bool> checkpointing_ = false;
  std::jthread copier_;  // joinable from the start of that copy until the checkpoint's
  std::jthread checkpointer_;
};

}  // namespace gpuadmit::store
