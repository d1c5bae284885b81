// The state directory: its lock, its database and its generations file.
#pragma once

#include <map>
#include <string>

#include "daemon/store/rows.h"
#include "os/files.h"

namespace gpuadmit::store {

std::string database_path(const std::string& directory);
// Says what is wrong with the directory's database, and for damage, how to start afresh.
Error explain(const std::string& directory, const Error& error);

class Store {
 public:
  // Makes the directory and the database where both are new. Damage changes nothing.
  static Result<std::unique_ptr<Store>> open(const std::string& directory, State& state);
  // Moves the database aside and makes an empty one with the same generations. Says what it did.
  static Result<std::string> start_afresh(const std::string& directory);

  // Rows wait here until a commit succeeds. A later one replaces an earlier one with its key.
  void put(Row row);
  void put_durably(Row row);
  // Written after the next commit.
  void put(Generations generations) { generations_ = std::move(generations); }
  // Writes what waits, in one transaction with `extra`, which is dropped if that fails.
  Status commit(const std::vector<Row>& extra = {});
  void forget_events_up_to(std::int64_t key);

  [[nodiscard]] std::size_t waiting() const { return waiting_.size(); }
  // Why the last commit failed, or empty.
  [[nodiscard]] const std::string& problem() const { return problem_; }

 private:
  Store(std::string directory, os::Fd lock, Database database)
      : directory_(std::move(directory)), lock_(std::move(lock)), database_(std::move(database)) {}
  Status write(const std::vector<Row>& extra);

  std::string directory_;
  os::Fd lock_;
  Database database_;
  std::map<std::pair<Table, std::int64_t>, Row> waiting_;
  bool durable_ = false;
  std::optional<Generations> generations_;
  std::string problem_;
};

}  // namespace gpuadmit::store
