// How a server sets up gRPC and takes its events. The benchmark's floors do the same.
#pragma once

#include <absl/synchronization/mutex.h>
#include <grpcpp/server_builder.h>

#include <atomic>
#include <climits>
#include <functional>

namespace gpuadmit::daemon {

inline void configure_transport(grpc::ServerBuilder& builder) {
  constexpr int kLargestRequestBytes = 64 * 1024;
  constexpr int kMostCallsPerConnection = 4096;
  // Debian builds Abseil with this debugging aid on, which slows every lock that gRPC takes.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
  builder.SetMaxReceiveMessageSize(kLargestRequestBytes);
  builder.AddChannelArgument(GRPC_ARG_MAX_CONCURRENT_STREAMS, kMostCallsPerConnection);
  // A current gRPC would otherwise fail some calls of any burst of more than a thousand.
  builder.AddChannelArgument("grpc.server.max_pending_requests", INT_MAX);
  builder.AddChannelArgument("grpc.server.max_pending_requests_hard_limit", INT_MAX);
  // A small compressed message can unpack to any size.
  builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_DEFLATE, false);
  builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_GZIP, false);
  // Neither helps on a Unix socket.
  builder.AddChannelArgument(GRPC_ARG_HTTP2_BDP_PROBE, 0);
  builder.AddChannelArgument(GRPC_ARG_ENABLE_CHANNELZ, 0);
}

// What to do when an operation has ended. Every tag on the queue is a `new Completion`.
class Completion {
 public:
  explicit Completion(std::function<void(bool ok)> task) : task_(std::move(task)) {
    handed_over_.store(true, std::memory_order_release);
  }

  // Runs the next one, if there is one or comes one before the queue is shut down. An exception
  // that escapes ends the program.
  static bool run_next(grpc::CompletionQueue& queue, bool wait = true) noexcept {
    void* tag = nullptr;
    bool ok = false;
    const auto deadline = (wait ? gpr_inf_future : gpr_inf_past)(GPR_CLOCK_MONOTONIC);
    if (queue.AsyncNext(&tag, &ok, deadline) != grpc::CompletionQueue::GOT_EVENT) {
      return false;
    }
    const std::unique_ptr<Completion> completion(static_cast<Completion*>(tag));
    std::ignore = completion->handed_over_.load(std::memory_order_acquire);
    completion->task_(ok);
    return true;
  }

  static void run_all(grpc::CompletionQueue& queue) {
    while (run_next(queue)) {
    }
  }

 private:
  std::function<void(bool)> task_;
  // gRPC orders the two threads too, but TSan cannot see into it.
  std::atomic<bool> handed_over_;
};

}  // namespace gpuadmit::daemon
