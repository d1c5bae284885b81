#include "daemon/store/store.h"

#include <sys/stat.h>
#include <unistd.h>

#include <ctime>

#include "core/base/check.h"
#include "daemon/base/log.h"

namespace gpuadmit::store {
namespace {

constexpr std::array<const char*, 3> kSuffixes = {"-wal", "-shm", ""};

std::string generations_path(const std::string& directory) { return directory + "/generations"; }

Result<os::Fd> lock_directory(const std::string& directory) {
  auto lock = os::lock_file(directory + "/lock");
  if (!lock && lock.error().code == ErrorCode::kFailedPrecondition) {
    return failure(lock.error().code, "another gpuadmitd uses the state directory ", directory);
  }
  if (lock && access(directory.c_str(), W_OK) != 0) {
    lock = os::system_error(directory);
  }
  if (!lock) {
    return prefixed("the state directory must be writable (see --state-dir)", lock.error());
  }
  return lock;
}

// The database has the generations too, so a damaged file is only reported, and written anew.
Generations read_generations(const std::string& directory) {
  const auto text = os::read_file(generations_path(directory));
  const auto parsed = text ? parse_generations(generations_path(directory), *text) : text.error();
  if (!parsed && parsed.error().code != ErrorCode::kNotFound) {
    daemon::log_warning(cat(parsed.error().message, "; it will be written anew"));
  }
  return parsed ? *parsed : Generations{};
}

// Under another name first, so that a database without tables is always a damaged one.
Status create_database(const std::string& directory, std::uint64_t backend_generation) {
  const std::string draft = database_path(directory) + ".new";
  for (const char* suffix : kSuffixes) {
    unlink((draft + suffix).c_str());
  }
  {
    GPUADMIT_ASSIGN(Database database, Database::open(draft, Database::Mode::kCreate));
    const Row daemon = row_of(DaemonState{backend_generation});
    GPUADMIT_TRY(database.write({&daemon}, true));
  }
  if (os::exists(draft + "-wal")) {
    return failure(ErrorCode::kInternal, "it could not be written out; is the disk full?");
  }
  return os::rename_durably(draft, database_path(directory));
}

Result<Database> open_database(const std::string& directory, State& state) {
  const std::string path = database_path(directory);
  const Generations generations = read_generations(directory);
  struct stat about {};
  if (stat(path.c_str(), &about) != 0) {
    if (os::exists(generations_path(directory)) || os::exists(path + "-wal")) {
      return invalid("it is missing, though a daemon has run here");
    }
    GPUADMIT_TRY(create_database(directory, 0));
  } else if (about.st_size == 0) {
    // SQLite would take this for a new database, and delete its log.
    return invalid("it is empty");
  }
  GPUADMIT_ASSIGN(Database database, Database::open(path, Database::Mode::kReadWrite));
  GPUADMIT_ASSIGN(state, read_state(database));
  if (state.daemon.backend_generation < generations.backend) {
    return invalid("it stops at start ", state.daemon.backend_generation, " of the daemon, but ",
                   generations_path(directory), " has seen start ", generations.backend);
  }
  GPUADMIT_TRY(database.verify());
  state.generations = generations;
  return database;
}

}  // namespace

std::string database_path(const std::string& directory) { return directory + "/state.db"; }

Error explain(const std::string& directory, const Error& error) {
  if (error.code != ErrorCode::kInvalidArgument) {
    return prefixed(cat("cannot use the database ", database_path(directory)), error);
  }
  return failure(ErrorCode::kFailedPrecondition, "the database ", database_path(directory),
                 " is damaged: ", error.message, ". It was left as it is. To set it aside and ",
                 "forget every grant, fault and drain, run: gpuadmitd --state-dir ", directory,
                 " --start-afresh");
}

Result<std::unique_ptr<Store>> Store::open(const std::string& directory, State& state) {
  const bool is_new = !os::exists(directory);
  if (const Status made = os::make_directories(directory); !made) {
    return prefixed("the state directory (see --state-dir)", made.error());
  }
  if (is_new) {
    chmod(directory.c_str(), S_IRWXU);  // whoever can read the database can lock it
  }
  GPUADMIT_ASSIGN(os::Fd lock, lock_directory(directory));
  auto database = open_database(directory, state);
  if (!database) {
    return explain(directory, database.error());
  }
  return std::unique_ptr<Store>(new Store(directory, std::move(lock), *std::move(database)));
}

Result<std::string> Store::start_afresh(const std::string& directory) {
  GPUADMIT_ASSIGN(const os::Fd lock, lock_directory(directory));
  const std::string path = database_path(directory);
  std::string kept = cat(path, ".old-", std::time(nullptr));
  while (os::exists(kept)) {
    kept += "+";
  }
  const bool existed = os::exists(path);
  for (const char* suffix : kSuffixes) {
    if (os::exists(path + suffix)) {
      GPUADMIT_TRY(os::rename_durably(path + suffix, kept + suffix));
    }
  }
  GPUADMIT_TRY(create_database(directory, read_generations(directory).backend));
  // Root runs this for a daemon that has a user of its own.
  if (struct stat about{}; geteuid() == 0 && stat(directory.c_str(), &about) == 0) {
    for (const std::string& file : {path, directory + "/lock"}) {
      if (lchown(file.c_str(), about.st_uid, about.st_gid) != 0) {
        return os::system_error(file);
      }
    }
  }
  return cat(existed ? cat("The old database is now ", kept, ". ") : "",
             "The daemon will start with an empty ledger, and its generations go on.");
}

void Store::put(Row row) {
  const std::pair key(row.table, row.key);
  waiting_.insert_or_assign(key, std::move(row));
}

void Store::put_durably(Row row) {
  put(std::move(row));
  durable_ = true;
}

Status Store::write(const std::vector<Row>& extra) {
  std::vector<const Row*> rows;
  rows.reserve(waiting_.size() + extra.size());
  for (const auto& [key, row] : waiting_) {
    rows.push_back(&row);
  }
  for (const Row& row : extra) {
    rows.push_back(&row);
  }
  if (!rows.empty()) {
    GPUADMIT_TRY(database_.write(rows, durable_));
    waiting_.clear();
    durable_ = false;
    problem_.clear();
  }
  return Done{};
}

Status Store::commit(const std::vector<Row>& extra) {
  Status written = write(extra);
  if (!written && problem_.empty()) {
    database_.shrink_log();
    written = write(extra);
  }
  if (!written) {
    problem_ = cat(database_path(directory_), ": ", written.error().message);
    return failure(written.error().code, problem_);
  }
  // After the database, so that a file ahead of it proves that the database has lost something.
  if (generations_ &&
      os::write_durably(generations_path(directory_), format_generations(*generations_))) {
    generations_.reset();
  }
  return Done{};
}

void Store::forget_events_up_to(std::int64_t key) {
  std::ignore = database_.erase_up_to(Table::kEvents, key);
}

}  // namespace gpuadmit::store
