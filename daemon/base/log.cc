#include "daemon/base/log.h"

#include <spdlog/async.h>
#include <spdlog/sinks/base_sink.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cstdio>
#include <semaphore>

#include "core/base/text.h"
#include "os/files.h"

namespace gpuadmit::daemon {
namespace {

constexpr std::size_t kQueuedLines = 1024;
constexpr Duration kFlushTimeout{300};

struct Level {
  spdlog::level::level_enum in_spdlog;
  const char* journal_prefix;
};
constexpr std::array<Level, 4> kLevels = {{{spdlog::level::debug, "<7>"},
                                           {spdlog::level::info, "<6>"},
                                           {spdlog::level::warn, "<4>"},
                                           {spdlog::level::err, "<3>"}}};

// It writes to the descriptor, so it holds no stdio lock while it is blocked. It signals each
// flush.
class StderrSink : public spdlog::sinks::base_sink<spdlog::details::null_mutex> {
 public:
  std::counting_semaphore<> flushed{0};

 protected:
  void sink_it_(const spdlog::details::log_msg& message) override {
    spdlog::memory_buf_t line;
    formatter_->format(message, line);
    std::ignore = os::write_all(STDERR_FILENO, {line.data(), line.size()});
  }
  void flush_() override { flushed.release(); }
};

struct Log {
  std::atomic<LogLevel> least = LogLevel::kInfo;
  bool to_journal = false;
  std::shared_ptr<StderrSink> sink = std::make_shared<StderrSink>();
  std::shared_ptr<spdlog::details::thread_pool> pool =
      std::make_shared<spdlog::details::thread_pool>(kQueuedLines, 1);
  std::shared_ptr<spdlog::logger> logger = std::make_shared<spdlog::async_logger>(
      "", sink, pool, spdlog::async_overflow_policy::overrun_oldest);
};

// Never destroyed: that would wait for a thread that may be blocked.
Log* the_log = nullptr;

bool stderr_is_the_journal() {
  struct stat about {};
  return fstat(STDERR_FILENO, &about) == 0 &&
         os::environment_variable("JOURNAL_STREAM") == cat(about.st_dev, ":", about.st_ino);
}

// gRPC and protobuf print a line for a client's bad message, and a write to the real stderr can
// block. Sanitizers and the C library report crashes to the descriptor, which stays as it is.
void log_what_libraries_print() {
  const auto write = [](void* /*cookie*/, const char* data, std::size_t size) {
    const std::string_view line(data, size);
    log_debug(line.substr(0, line.find_last_not_of('\n') + 1));
    return static_cast<ssize_t>(size);
  };
  stderr = fopencookie(nullptr, "w", {.write = write});
  std::setvbuf(stderr, nullptr, _IOLBF, BUFSIZ);
}

// The state in memory can no longer be trusted, but the stored state can, and systemd restarts us.
[[noreturn]] void log_and_abort() {
  std::string reason = "std::terminate was called";
  try {
    if (const std::exception_ptr thrown = std::current_exception()) {
      std::rethrow_exception(thrown);
    }
  } catch (const std::exception& error) {
    reason = error.what();
  } catch (...) {
    reason = "an exception of an unknown type";
  }
  log_error(cat("aborting after an internal error: ", reason));
  flush_log();
  std::abort();
}

}  // namespace

void start_log(LogLevel least) {
  the_log = new Log{least, stderr_is_the_journal()};
  the_log->logger->set_level(spdlog::level::debug);
  the_log->logger->set_pattern(the_log->to_journal ? "%v" : "%Y-%m-%d %T.%e %l: %v");
  log_what_libraries_print();
  std::set_terminate(log_and_abort);
}

void set_log_level(LogLevel least) {
  if (the_log != nullptr) {
    the_log->least = least;
  }
}

void flush_log() {
  if (the_log != nullptr) {
    the_log->logger->flush();
    std::ignore = the_log->sink->flushed.try_acquire_for(kFlushTimeout);
  }
}

void report_fatal(std::string_view text) {
  std::ignore =
      os::write_all(STDERR_FILENO, cat(stderr_is_the_journal() ? kLevels.back().journal_prefix : "",
                                       "gpuadmitd: ", printable(text), "\n"));
}

void log(LogLevel level, std::string_view text) {
  if (the_log != nullptr && level >= the_log->least) {
    const Level& named = kLevels.at(static_cast<std::size_t>(level));
    the_log->logger->log(named.in_spdlog,
                         cat(the_log->to_journal ? named.journal_prefix : "", printable(text)));
  }
}

}  // namespace gpuadmit::daemon
