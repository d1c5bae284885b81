// One SQLite connection to a set of tables that all map an integer to checksummed bytes.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/base/check.h"

struct sqlite3;
struct sqlite3_stmt;

namespace gpuadmit::store {

inline constexpr int kSchemaVersion = 1;
// Of the files that make up a database.
inline constexpr std::array<const char*, 3> kSuffixes = {"-wal", "-shm", ""};

// Those of the state, and then those of the usage.
enum class Table {
  kDaemon,
  kDevices,
  kRecords,
  kAttributions,
  kGrants,
  kWaiters,
  kEvents,
  kCheckpoint,
  kHours,
  kPeaks
};
inline constexpr std::size_t kTableCount = 10;

// What one kind of database has.
struct Schema {
  int application_id;
  int version;
  Table first;
  Table last;
};
inline constexpr Schema kStateSchema{0x67707561, kSchemaVersion, Table::kDaemon,
                                     Table::kEvents};                                    // "gpua"
inline constexpr Schema kUsageSchema{0x67707575, 1, Table::kCheckpoint, Table::kPeaks};  // "gpuu"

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

  static Result<Database> open(const std::string& path, Mode mode, Schema schema = kStateSchema);
  // It is made under another name first, so that a database without tables is always a damaged one.
  static Status create(const std::string& path, Schema schema, const std::vector<const Row*>& rows);

  // Walks every page, and trusts the database if that passes.
  Status verify();
  // Until this is called, closing leaves the files exactly as they were.
  void trust();
  // Visits the rows with keys above `after`.
  Status scan(Table table, std::int64_t after, Order order, const Visitor& visit);
  // 0 for an empty table.
  Result<std::int64_t> last_key(Table table);
  // All or nothing. A durable write is on the disk when this returns.
  Status write(const std::vector<const Row*>& rows, bool durable);
  Status erase_up_to(Table table, std::int64_t key);
  // Erases all rows but so many with the highest keys.
  Status keep_last(Table table, std::int64_t count);
  [[nodiscard]] bool log_is_nearly_long() const;
  [[nodiscard]] bool log_is_long() const;
  // Gives a task for another thread, which copies the log so far into the database while this
  // connection goes on writing. That leaves the next checkpoint little to do.
  std::function<void()> copy_log_ahead();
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

  Schema schema_ = kStateSchema;
  std::unique_ptr<int> log_pages_ = std::make_unique<int>();  // SQLite keeps its address
  std::unique_ptr<sqlite3, Closer> connection_;
  Statement open_read_;
  Statement begin_;
  Statement commit_;
  std::array<Statement, kTableCount> puts_;
  std::array<Statement, kTableCount> erases_;
};

// Visits the rows with keys above `after` in their order, each as a Message, while `visit` says so.
template <class Message, class Visit>
Status scan_as(Database& database, Table table, std::int64_t after, Visit visit) {
  Message message;
  return database.scan(
      table, after, Database::Order::kAscending,
      [&](std::int64_t key, std::string_view value) -> Result<bool> {
        if (!message.ParseFromArray(value.data(), static_cast<int>(value.size()))) {
          return invalid("row ", key, " is not a ", message.GetTypeName());
        }
        return visit(key, message);
      });
}

}  // namespace gpuadmit::store
