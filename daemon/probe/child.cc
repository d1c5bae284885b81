#include "daemon/probe/child.h"

#include <sys/prctl.h>
#include <unistd.h>

#include <climits>
#include <condition_variable>
#include <csignal>
#include <deque>
#include <mutex>
#include <thread>

#include "daemon/probe/cuda_driver.h"
#include "daemon/probe/nvml_activity.h"
#include "daemon/probe/nvml_driver.h"
#include "daemon/probe/process_cache.h"
#include "daemon/probe/wire.h"

namespace gpuadmit::probe {
namespace {

// An event ends the wait at once. After each wait the GPUs are counted again.
constexpr Duration kEventWait{3000};
constexpr Duration kLeastEventWait{100};

void send(const Report& report) {
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  if (!send_messages<Report>(kChildFd, {&report, 1})) {
    _exit(0);
  }
}

// The kernel's own count. NVML's may stay as it was at init.
std::size_t gpus_in_procfs() {
  static const bool has_procfs = os::exists("/proc/driver/nvidia");
  if (!has_procfs) {
    return 0;
  }
  const auto names = os::list_directory("/proc/driver/nvidia/gpus");
  return names ? names->size() : 0;
}

// The commands for one device's lifecycle thread. Each has its own, so that a GPU that hangs holds
// up no other.
class CommandQueue {
 public:
  void post(const Command& command) {
    {
      const std::scoped_lock lock(mutex_);
      commands_.push_back(command);
    }
    posted_.notify_one();
  }

  Command next() {
    std::unique_lock lock(mutex_);
    posted_.wait(lock, [&] { return !commands_.empty(); });
    Command command = std::move(commands_.front());
    commands_.pop_front();
    return command;
  }

 private:
  std::mutex mutex_;
  std::condition_variable posted_;
  std::deque<Command> commands_;
};

class NvmlChild {
 public:
  // On a thread of its own, which then waits for events.
  void start() {
    Report report;
    const std::size_t in_procfs = gpus_in_procfs();
    std::unique_ptr<NvmlDriver> driver = NvmlDriver::start(*report.mutable_hello());
    {
      const std::scoped_lock lock(mutex_);
      driver_ = std::move(driver);
    }
    send(report);
    while (driver_) {
      wait_for_event();
      const unsigned count = report.hello().count();
      if (driver_->count().value_or(count) != count || gpus_in_procfs() != in_procfs) {
        Report changed;
        changed.set_gpus_changed(true);
        send(changed);
      }
    }
  }

  void dispatch(const Command& command) {
    const auto [entry, is_new] = queues_.try_emplace(command.index());
    CommandQueue& commands = entry->second;
    commands.post(command);
    if (is_new) {
      std::thread([this, &commands] { serve(commands); }).detach();
    }
  }

 private:
  [[noreturn]] void serve(CommandQueue& commands) {
    nvmlDevice_t device = nullptr;
    Opened opened;
    LastUses last_uses;
    ProcessCache processes;
    ActivityReader activity;
    std::unique_lock first_use(mutex_);
    NvmlDriver& driver = *driver_;
    first_use.unlock();
    // Protobuf keeps the room of a message that is cleared, which saves most allocations.
    Report sampled;
    Reading& reading = *sampled.mutable_reading();
    while (true) {
      const Command command = commands.next();
      if (command.sample()) {
        sampled.set_index(command.index());
        reading.Clear();
        driver.read(device, opened, command.unified(), last_uses, reading);
        processes.fill(reading);
        if (!opened.mig_mode() && !reading.has_failure()) {
          activity.read(driver.library(), device, processes, reading);
        }
        send(sampled);
      } else {
        Report report;
        report.set_index(command.index());
        device = driver.open(command.index(), *report.mutable_opened());
        opened = report.opened();
        const std::scoped_lock lock(mutex_);
        indices_[device] = command.index();
        send(report);
      }
    }
  }

  void wait_for_event() {
    nvmlEventData_t event{};
    const auto began = std::chrono::steady_clock::now();
    const nvmlReturn_t result =
        driver_->has_events()
            ? driver_->wait_for_event(event, static_cast<unsigned>(kEventWait.count()))
            : NVML_ERROR_NOT_SUPPORTED;
    Report report;
    if (result == NVML_SUCCESS && event.eventType == nvmlEventTypeXidCriticalError) {
      const std::scoped_lock lock(mutex_);
      if (const auto index = indices_.find(event.device); index != indices_.end()) {
        report.set_index(index->second);
        report.mutable_xid()->set_number(static_cast<unsigned>(event.eventData));
        if (!is_all_ones(event.gpuInstanceId)) {
          report.mutable_xid()->set_gpu_instance_id(event.gpuInstanceId);
        }
        send(report);
      }
    } else if (result == NVML_ERROR_GPU_IS_LOST) {
      report.set_gpu_lost(true);
      send(report);
    }
    // A wait that fails, or has no device to wait for, returns at once and would spin.
    if (result != NVML_SUCCESS) {
      std::this_thread::sleep_until(began + kLeastEventWait);
    }
  }

  std::mutex mutex_;
  std::unique_ptr<NvmlDriver> driver_;  // set before the hello, and so before any command
  std::map<nvmlDevice_t, unsigned> indices_;
  std::map<unsigned, CommandQueue> queues_;
};

}  // namespace

void run_child(std::string_view kind) {
  prctl(PR_SET_NAME, "gpuadmit-probe");
  // Signals to the whole process group are the daemon's to act on.
  std::signal(SIGINT, SIG_IGN);
  std::signal(SIGTERM, SIG_IGN);
  close_range(kChildFd + 1, INT_MAX, 0);

  NvmlChild nvml;
  std::thread([&] {
    if (kind == kNvmlChild) {
      nvml.start();
    } else {
      Report report;
      *report.mutable_cuda() = ask_cuda();
      send(report);
    }
    _exit(0);
  }).detach();
  for (Inbox inbox; inbox.fill(kChildFd);) {
    for (Command command; inbox.take(command);) {
      nvml.dispatch(command);
    }
  }
  _exit(0);
}

}  // namespace gpuadmit::probe
