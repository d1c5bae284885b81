#include "client/serve/base/log.h"

#include <unistd.h>

#include <thread>

#include "core/base/text.h"
#include "os/files.h"

namespace gpuadmit::serve {

Log::Log() {
  std::thread([this] {
    std::unique_lock lock(mutex_);
    while (true) {
      changed_.wait(lock, [this] { return !unwritten_.empty(); });
      std::string text = std::exchange(unwritten_, {});
      if (const std::size_t dropped = std::exchange(dropped_, 0); dropped > 0) {
        text += cat("gpuadmit: ", dropped, " lines were dropped, since stderr was not read\n");
      }
      is_writing_ = true;
      lock.unlock();
      std::ignore = os::write_all(STDERR_FILENO, text);
      lock.lock();
      is_writing_ = false;
      changed_.notify_all();
    }
  }).detach();
}

void Log::write(std::string_view line) {
  const std::scoped_lock lock(mutex_);
  if (unwritten_.size() > kMiB) {
    ++dropped_;
    return;
  }
  unwritten_.append(line).push_back('\n');
  changed_.notify_all();
}

void Log::flush() {
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, std::chrono::seconds(1),
                    [this] { return unwritten_.empty() && !is_writing_; });
}

}  // namespace gpuadmit::serve
