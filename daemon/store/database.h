// One SQLite connection to a set of tables that all map an integer to checksummed bytes.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/base/result.h"

struct sqlite3;
struct sqlite3_stmt;

namespace gpuadmit::store {

inline constexpr int kSchemaVersion = 1;

enum class Table { kDaemon, kDevices, kRecords, kAttributions, kGrants, kWaiters, kEvents };
inline constexpr std::size_t kTableCount = 7;

struct Row {
  Table table = Table::kDaemon;
  std::int64_t key = 0;
  std::optional<std::string> value;  // nothing: erase it
};

// An error with the code kInvalidArgument means that the file is damaged.
class Database {
 public:
  enum class Mode { kCreate, kReadWrite, kReadOnly };
  enum class Order { kAscending, kDescending };
  // Returns whether to go on.
  using Visitor = std::function<Result<bool>(std::int64_t key, std::string_view value)>;

  static Result<Database> open(const std::string& path, Mode mode);

  // Walks every page. Until this has passed, closing leaves the files exactly as they were.
  Status verify();
  // Visits the rows with keys above `after`.
  Status scan(Table table, std::int64_t after, Order order, const Visitor& visit);
  // 0 for an empty table.
  Result<std::int64_t> last_key(Table table);
  // All or nothing. A durable write is on the disk when this returns.
  Status write(const std::vector<const Row*>& rows, bool durable);
  Status erase_up_to(Table table, std::int64_t key);
  [[nodiscard]] bool log_is_long() const;
  // Moves the log into the database and begins it again. It waits for the disk three times.
  void checkpoint();
  // Moves the log into the database and gives its space back. Call it only after a failed write.
  void shrink_log();

 private:
  struct Closer {
    void operator()(sqlite3* connection) const;
    void operator()(sqlite3_stmt* statement) const;
  };
  using Statement = std::unique_ptr<sqlite3_stmt, Closer>;

  [[nodiscard]] Error last_error() const;
  Result<Statement> prepare(const std::string& sql);
  Status execute(const std::string& sql);
  Result<std::string> ask(const std::string& sql);
  Status step(const Statement& statement);
  Status create_tables();
  Status check_identity();
  Status prepare_writes();
  Status write_rows(const std::vector<const Row*>& rows);

  std::unique_ptr<int> log_pages_ = std::make_unique<int>();  // SQLite keeps its address
  std::unique_ptr<sqlite3, Closer> connection_;
  Statement open_read_;
  Statement begin_;
  Statement commit_;
  std::array<Statement, kTableCount> puts_;
  std::array<Statement, kTableCount> erases_;
};

}  // namespace gpuadmit::store
