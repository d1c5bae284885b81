#include "daemon/store/store.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <ctime>

#include "core/base/check.h"
#include "daemon/base/log.h"

namespace gpuadmit::store {
namespace {

// A fault, a drain or a new generation takes about 8 KiB of this.
constexpr off_t kReservedBytes = 512 * kKiB;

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

Result<Generations> read_generations_file(const std::string& directory) {
  GPUADMIT_ASSIGN(const std::string text, os::read_file(generations_path(directory)));
  return parse_generations(generations_path(directory), text);
}

Status read_old_generations(const std::string& path, Generations& generations) {
  // SQLite would take an empty file for a new database, and delete its log.
  if (struct stat about{}; stat(path.c_str(), &about) != 0 || about.st_size == 0) {
    return invalid("it is missing or empty");
  }
  GPUADMIT_ASSIGN(Database database, Database::open(path, Database::Mode::kReadOnly));
  return read_generations(database, generations);
}

// Grant ids begin with the backend generation, so one that is lost needs a successor that no run
// can have had. Starts are far rarer than hours, and each database set aside adds a further margin.
Result<std::uint64_t> unused_backend_generation(const std::string& directory) {
  GPUADMIT_ASSIGN(const auto names, os::list_directory(directory));
  const auto set_aside = std::ranges::count_if(
      names, [](const std::string& name) { return name.starts_with("state.db.old-"); });
  return static_cast<std::uint64_t>(std::time(nullptr) / 3600 + 1000 * set_aside);
}

Status create_database(const std::string& directory, std::uint64_t backend_generation) {
  const Row daemon = row_of(DaemonState{backend_generation});
  return Database::create(database_path(directory), kStateSchema, {&daemon});
}

Result<Database> open_database(const std::string& directory, State& state) {
  const std::string path = database_path(directory);
  // The database has the generations too, so a damaged file is only reported, and written anew.
  const auto file = read_generations_file(directory);
  if (!file && file.error().code != ErrorCode::kNotFound) {
    daemon::log_warning(cat(file.error().message, "; it will be written anew"));
  }
  const Generations generations = file ? *file : Generations{};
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
  // The last run's reserve is given up first, as SQLite needs room merely to open the database.
  const std::string reserve_path = directory + "/reserve";
  unlink(reserve_path.c_str());
  os::Fd reserve(::open(reserve_path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600));
  if (!reserve) {
    return os::system_error(reserve_path);
  }
  auto database = open_database(directory, state);
  if (!database) {
    return explain(directory, database.error());
  }
  return std::unique_ptr<Store>(
      new Store(directory, std::move(lock), std::move(reserve), *std::move(database)));
}

Result<std::string> Store::start_afresh(const std::string& directory) {
  const std::string path = database_path(directory);
  const bool was_used = os::exists(directory + "/lock") || os::exists(path) ||
                        os::exists(generations_path(directory));
  GPUADMIT_ASSIGN(const os::Fd lock, lock_directory(directory));
  const auto file = read_generations_file(directory);
  Generations generations = file ? *file : Generations{};
  const bool are_lost = !read_old_generations(path, generations) && !file && was_used;
  if (are_lost) {
    GPUADMIT_ASSIGN(const std::uint64_t unused, unused_backend_generation(directory));
    generations.backend = std::max(generations.backend + 1, unused);
  }
  GPUADMIT_TRY(os::write_durably(generations_path(directory), format_generations(generations)));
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
  GPUADMIT_TRY(create_database(directory, generations.backend));
  // Root runs this for a daemon that has a user of its own.
  if (struct stat about{}; geteuid() == 0 && stat(directory.c_str(), &about) == 0) {
    for (const std::string& made : {path, directory + "/lock", generations_path(directory)}) {
      if (lchown(made.c_str(), about.st_uid, about.st_gid) != 0) {
        return os::system_error(made);
      }
    }
  }
  return cat(existed ? cat("The old database is now ", kept, ". ") : "",
             "The daemon will start with an empty ledger",
             are_lost
                 ? cat(". The generations are lost, as neither ", generations_path(directory),
                       " nor the database could be read: a GPU's may begin again at 1, and the ",
                       "daemon's jumps to ", generations.backend + 1,
                       " so that no grant id is used twice.")
                 : ", and its generations go on.");
}

void Store::put(Row row, Urgency urgency) {
  const std::pair key(row.table, row.key);
  waiting_.insert_or_assign(key, std::move(row));
  const bool durable = urgency == Urgency::kDurable;
  has_durable_rows_ = has_durable_rows_ || durable;
  commit_is_due_ = commit_is_due_ || durable || (urgency == Urgency::kSoon && problem_.empty());
}

// The checkpoint's thread has the connection to itself until it ends.
Database& Store::database() {
  if (checkpointer_.joinable()) {
    checkpointer_.join();
  }
  return database_;
}

void Store::checkpoint_if_due(std::function<void()> on_done) {
  if (checkpointing_ || !database().log_is_nearly_long()) {
    return;
  }
  if (!database_.log_is_long()) {
    if (!copier_.joinable()) {
      copier_ = std::jthread(database_.copy_log_ahead());
    }
  } else {
    checkpointing_ = true;
    checkpointer_ =
        std::jthread([this, copier = std::move(copier_), on_done = std::move(on_done)]() mutable {
          copier = {};  // waits for it
          database_.checkpoint();
          checkpointing_ = false;
          on_done();
        });
  }
}

void Store::release_reserve() {
  if (ftruncate(reserve_.get(), 0) == 0) {
    reserved_bytes_ = 0;
  }
}

// It grows a block at a time, so that it takes back whatever room a full disk has left.
void Store::fill_reserve() {
  constexpr off_t kBlock = 4 * kKiB;
  while (reserved_bytes_ < kReservedBytes &&
         posix_fallocate(reserve_.get(), reserved_bytes_, kBlock) == 0) {
    reserved_bytes_ += kBlock;
  }
}

Status Store::write(const std::vector<Row>& extra, bool durable, bool with_events) {
  const auto end = with_events ? waiting_.end() : waiting_.lower_bound({Table::kEvents, 0});
  std::vector<const Row*> rows;
  rows.reserve(waiting_.size() + extra.size());
  for (auto row = waiting_.begin(); row != end; ++row) {
    rows.push_back(&row->second);
  }
  for (const Row& row : extra) {
    rows.push_back(&row);
  }
  if (!rows.empty()) {
    GPUADMIT_TRY(database().write(rows, durable));
    waiting_.erase(waiting_.begin(), end);
    has_durable_rows_ = false;
    if (with_events) {
      problem_.clear();
    }
  }
  return Done{};
}

Status Store::commit(const std::vector<Row>& extra, Urgency urgency) {
  commit_is_due_ = false;
  const bool durable = has_durable_rows_ || urgency == Urgency::kDurable;
  Status written = write(extra, durable, true);
  if (!written && problem_.empty()) {
    copier_ = {};  // waits for it, since two cannot move the log at once
    database().shrink_log();
    written = write(extra, durable, true);
  }
  if (!written) {
    problem_ = cat(database_path(directory_), ": ", written.error().message);
  }
  if (!written && durable) {
    release_reserve();
    written = write(extra, durable, false);
  }
  // The file follows the database, so that a file ahead of it proves that it has lost something.
  if (written && generations_) {
    release_reserve();
    if (os::write_durably(generations_path(directory_), format_generations(*generations_))) {
      generations_.reset();
    }
  }
  fill_reserve();
  return written ? written : failure(written.error().code, problem_);
}

void Store::forget_events_up_to(std::int64_t key) {
  std::ignore = database().erase_up_to(Table::kEvents, key);
}

}  // namespace gpuadmit::store
