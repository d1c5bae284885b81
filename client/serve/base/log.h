// Writes lines to stderr on a thread, so that a reader who stalls holds up no request.
#pragma once

#include <condition_variable>
#include <mutex>
#include <string>

namespace gpuadmit::serve {

// It must live until the process exits.
class Log {
 public:
  Log();

  // Lines are dropped, and counted, while a MiB is unwritten.
  void write(std::string_view line);
  // Waits for a second at most.
  void flush();

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::string unwritten_;
  bool is_writing_ = false;
  std::size_t dropped_ = 0;
};

}  // namespace gpuadmit::serve
