#include "daemon/store/database.h"

#include <sqlite3.h>
#include <unistd.h>
#include <zlib.h>

#include <system_error>

#include "core/base/check.h"
#include "os/files.h"

namespace gpuadmit::store {
namespace {

// Grants wait during a checkpoint, so there is only one for each 8 MiB of log.
constexpr int kPagesPerCheckpoint = 8000;
// At the highest rate of grants, the rest takes about as long to write as these do to copy.
constexpr int kPagesCopiedAhead = 7000;
constexpr std::array<const char*, kTableCount> kTableNames = {
    "daemon",  "devices", "records",    "attributions", "grants",
    "waiters", "events",  "checkpoint", "hours",        "peaks"};

std::size_t index_of(Table table) { return static_cast<std::size_t>(table); }
const char* name_of(Table table) { return kTableNames.at(index_of(table)); }

// SQLite checks its own structure, but would not notice other bytes inside a row.
std::int64_t checksum(std::int64_t key, std::string_view value) {
  return static_cast<std::int64_t>(crc32_z(
      static_cast<std::uint32_t>(key), reinterpret_cast<const Bytef*>(value.data()), value.size()));
}

// SQLite cannot read a WAL database in a folder where it may not create the log. If there is no log
// then nobody is writing, so the file can safely be opened as immutable.
std::string uri_of(const std::string& path, Database::Mode mode) {
  std::string uri = "file://";
  for (const char letter : os::absolute(path)) {
    uri += letter == '%'   ? "%25"
           : letter == '?' ? "%3f"
           : letter == '#' ? "%23"
                           : std::string(1, letter);
  }
  const bool at_rest = mode == Database::Mode::kReadOnly && !os::exists(path + "-wal");
  return at_rest && access(path.c_str(), W_OK) != 0 ? uri + "?immutable=1" : uri;
}

}  // namespace

void Database::Closer::operator()(sqlite3* connection) const { sqlite3_close_v2(connection); }
void Database::Closer::operator()(sqlite3_stmt* statement) const { sqlite3_finalize(statement); }

Error Database::last_error() const {
  sqlite3* connection = connection_.get();
  const int code = sqlite3_errcode(connection);
  const int number = sqlite3_system_errno(connection);
  const bool damaged = code == SQLITE_CORRUPT || code == SQLITE_NOTADB || code == SQLITE_ERROR;
  const bool from_system = number != 0 && (code == SQLITE_IOERR || code == SQLITE_CANTOPEN);
  return failure(damaged ? ErrorCode::kInvalidArgument : ErrorCode::kInternal,
                 printable(sqlite3_errmsg(connection)),
                 from_system ? cat(" (", std::generic_category().message(number), ")") : "");
}

Result<Database::Statement> Database::prepare(const std::string& sql) {
  sqlite3_stmt* statement = nullptr;
  if (sqlite3_prepare_v2(connection_.get(), sql.c_str(), -1, &statement, nullptr) != SQLITE_OK) {
    return last_error();
  }
  return Statement(statement);
}

Status Database::execute(const std::string& sql) {
  if (sqlite3_exec(connection_.get(), sql.c_str(), nullptr, nullptr, nullptr) != SQLITE_OK) {
    return last_error();
  }
  return Done{};
}

Result<std::string> Database::ask(const std::string& sql) {
  GPUADMIT_ASSIGN(const Statement statement, prepare(sql));
  if (sqlite3_step(statement.get()) != SQLITE_ROW) {
    return last_error();
  }
  const unsigned char* text = sqlite3_column_text(statement.get(), 0);
  return std::string(text == nullptr ? "" : reinterpret_cast<const char*>(text));
}

Status Database::step(const Statement& statement) {
  Status status = sqlite3_step(statement.get()) == SQLITE_DONE ? Status(Done{}) : last_error();
  sqlite3_reset(statement.get());
  return status;
}

Result<Database> Database::open(const std::string& path, Mode mode, Schema schema) {
  const int access = mode == Mode::kReadOnly ? SQLITE_OPEN_READONLY : SQLITE_OPEN_READWRITE;
  sqlite3* connection = nullptr;
  const int opened = sqlite3_open_v2(uri_of(path, mode).c_str(), &connection,
                                     access | SQLITE_OPEN_URI | SQLITE_OPEN_NOMUTEX |
                                         (mode == Mode::kCreate ? SQLITE_OPEN_CREATE : 0),
                                     nullptr);
  Database database;
  database.schema_ = schema;
  database.connection_.reset(connection);
  if (opened != SQLITE_OK) {
    return database.last_error();
  }
  sqlite3_busy_timeout(connection, mode == Mode::kReadOnly ? 2000 : 100);
  if (mode == Mode::kCreate) {
    GPUADMIT_TRY(database.create_tables());
  } else {
    sqlite3_db_config(connection, SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, 1, nullptr);
    GPUADMIT_TRY(database.check_identity());
  }
  if (mode != Mode::kReadOnly) {
    GPUADMIT_TRY(database.prepare_writes());
  }
  return database;
}

Status Database::create(const std::string& path, Schema schema,
                        const std::vector<const Row*>& rows) {
  const std::string draft = path + ".new";
  for (const char* suffix : kSuffixes) {
    unlink((draft + suffix).c_str());
  }
  {
    GPUADMIT_ASSIGN(Database database, open(draft, Mode::kCreate, schema));
    GPUADMIT_TRY(database.write(rows, true));
  }
  if (os::exists(draft + "-wal")) {
    return failure(ErrorCode::kInternal, "it could not be written out; is the disk full?");
  }
  return os::rename_durably(draft, path);
}

// The pages are small, because each commit writes whole ones and a grant is a few hundred bytes.
Status Database::create_tables() {
  std::string sql = cat("PRAGMA page_size = 1024; PRAGMA journal_mode = WAL; BEGIN;",
                        "PRAGMA application_id = ", schema_.application_id, ";",
                        "PRAGMA user_version = ", schema_.version, ";");
  for (std::size_t i = index_of(schema_.first); i <= index_of(schema_.last); ++i) {
    sql += cat("CREATE TABLE ", kTableNames.at(i),
               " (key INTEGER PRIMARY KEY, value BLOB NOT NULL, checksum INTEGER NOT NULL);");
  }
  return execute(sql + "COMMIT;");
}

Status Database::check_identity() {
  GPUADMIT_ASSIGN(const std::string application, ask("PRAGMA application_id"));
  GPUADMIT_ASSIGN(const std::string version, ask("PRAGMA user_version"));
  if (application != cat(schema_.application_id) || parse_integer<int>(version) < 1) {
    return invalid("it is empty, or not gpuadmit's");
  }
  if (version != cat(schema_.version)) {
    return failure(ErrorCode::kFailedPrecondition, "it has schema version ", version,
                   ", and this gpuadmitd knows only up to ", schema_.version,
                   "; run the newer gpuadmitd that wrote it");
  }
  return Done{};
}

Status Database::prepare_writes() {
  if (sqlite3_db_readonly(connection_.get(), "main") == 1) {
    return failure(ErrorCode::kPermissionDenied, "it is read-only for this user");
  }
  GPUADMIT_TRY(
      execute("PRAGMA synchronous = NORMAL;"
              "PRAGMA journal_size_limit = 16777216; PRAGMA secure_delete = OFF;"));
  // This hook replaces the one with which SQLite would make a checkpoint inside a commit.
  const auto note_pages = [](void* log_pages, sqlite3*, const char*, int pages) {
    *static_cast<int*>(log_pages) = pages;
    return SQLITE_OK;
  };
  sqlite3_wal_hook(connection_.get(), note_pages, log_pages_.get());
  GPUADMIT_ASSIGN(open_read_, prepare("SELECT 1 FROM sqlite_master"));
  GPUADMIT_ASSIGN(begin_, prepare("BEGIN IMMEDIATE"));
  GPUADMIT_ASSIGN(commit_, prepare("COMMIT"));
  for (std::size_t i = index_of(schema_.first); i <= index_of(schema_.last); ++i) {
    GPUADMIT_ASSIGN(puts_.at(i),
                    prepare(cat("REPLACE INTO ", kTableNames.at(i), " VALUES (?,?,?)")));
    GPUADMIT_ASSIGN(erases_.at(i),
                    prepare(cat("DELETE FROM ", kTableNames.at(i), " WHERE key = ?")));
  }
  return Done{};
}

Status Database::verify() {
  GPUADMIT_ASSIGN(const std::string finding, ask("PRAGMA quick_check(1)"));
  if (finding != "ok") {
    return invalid(printable(finding));
  }
  trust();
  return Done{};
}

void Database::trust() {
  sqlite3_db_config(connection_.get(), SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, 0, nullptr);
}

Status Database::scan(Table table, std::int64_t after, Order order, const Visitor& visit) {
  GPUADMIT_ASSIGN(const Statement statement,
                  prepare(cat("SELECT key, value, checksum FROM ", name_of(table), " WHERE key > ",
                              after, " ORDER BY key", order == Order::kDescending ? " DESC" : "")));
  int stepped = SQLITE_ROW;
  while ((stepped = sqlite3_step(statement.get())) == SQLITE_ROW) {
    const std::int64_t key = sqlite3_column_int64(statement.get(), 0);
    const auto* bytes = static_cast<const char*>(sqlite3_column_blob(statement.get(), 1));
    const std::string_view value(
        bytes == nullptr ? "" : bytes,
        static_cast<std::size_t>(sqlite3_column_bytes(statement.get(), 1)));
    if (sqlite3_column_int64(statement.get(), 2) != checksum(key, value)) {
      return invalid("row ", key, " of ", name_of(table), " fails its checksum");
    }
    GPUADMIT_ASSIGN(const bool go_on, visit(key, value));
    if (!go_on) {
      return Done{};
    }
  }
  return stepped == SQLITE_DONE ? Status(Done{}) : last_error();
}

Result<std::int64_t> Database::last_key(Table table) {
  GPUADMIT_ASSIGN(const std::string key, ask(cat("SELECT max(key) FROM ", name_of(table))));
  return parse_integer<std::int64_t>(key).value_or(0);
}

Status Database::write_rows(const std::vector<const Row*>& rows) {
  GPUADMIT_TRY(step(begin_));
  for (const Row* row : rows) {
    const Statement& statement = (row->value ? puts_ : erases_).at(index_of(row->table));
    sqlite3_bind_int64(statement.get(), 1, row->key);
    if (row->value) {
      sqlite3_bind_blob64(statement.get(), 2, row->value->data(), row->value->size(),
                          SQLITE_STATIC);
      sqlite3_bind_int64(statement.get(), 3, checksum(row->key, *row->value));
    }
    GPUADMIT_TRY(step(statement));
  }
  return step(commit_);
}

Status Database::write(const std::vector<const Row*>& rows, bool durable) {
  if (durable) {
    GPUADMIT_TRY(execute("PRAGMA synchronous = FULL"));
  }
  Status written = write_rows(rows);
  if (sqlite3_get_autocommit(connection_.get()) == 0) {
    std::ignore = execute("ROLLBACK");
  }
  if (durable) {
    std::ignore = execute("PRAGMA synchronous = NORMAL");
  }
  // A read that stays open keeps SQLite's read lock, which saves four of a commit's six lock calls.
  // It ends after a failure, and before a checkpoint, which it would block.
  if (!written) {
    sqlite3_reset(open_read_.get());
  } else if (sqlite3_stmt_busy(open_read_.get()) == 0) {
    sqlite3_step(open_read_.get());
  }
  return written;
}

Status Database::erase_up_to(Table table, std::int64_t key) {
  return execute(cat("DELETE FROM ", name_of(table), " WHERE key <= ", key));
}

Status Database::keep_last(Table table, std::int64_t count) {
  return execute(cat("DELETE FROM ", name_of(table), " WHERE key <= (SELECT key FROM ",
                     name_of(table), " ORDER BY key DESC LIMIT 1 OFFSET ", count, ")"));
}

bool Database::log_is_nearly_long() const { return *log_pages_ >= kPagesCopiedAhead; }
bool Database::log_is_long() const { return *log_pages_ >= kPagesPerCheckpoint; }

// The open read bounds what may be copied, so it begins anew. It also keeps the next write from
// starting the log again, for which that would wait for the disk.
std::function<void()> Database::copy_log_ahead() {
  sqlite3_reset(open_read_.get());
  sqlite3_step(open_read_.get());
  return [path = std::string(sqlite3_db_filename(connection_.get(), "main")), schema = schema_] {
    if (Result<Database> other = open(path, Mode::kReadWrite, schema)) {
      std::ignore = other->execute("PRAGMA wal_checkpoint");
    }
  };
}

// The first write after a checkpoint waits for an fsync of the log's new header, so one that
// changes nothing is made here.
void Database::checkpoint() {
  sqlite3_reset(open_read_.get());
  std::ignore = execute(cat("PRAGMA wal_checkpoint; PRAGMA user_version = ", schema_.version));
  *log_pages_ = 0;
}

// No copy ahead may begin until a write has followed: in SQLite before 3.51.3, a checkpoint that
// races with a write that starts the log again can lose that write.
void Database::shrink_log() {
  std::ignore = execute("PRAGMA wal_checkpoint(TRUNCATE)");
  *log_pages_ = 0;
}

}  // namespace gpuadmit::store
