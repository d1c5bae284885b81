// Takes signals on a thread, where any code may handle them.
#pragma once

#include <csignal>
#include <functional>
#include <initializer_list>

namespace gpuadmit::cli {

// Blocks those of these that are not ignored, as nohup ignores SIGHUP. Call it before any thread
// starts.
sigset_t block_signals(std::initializer_list<int> numbers);
// The handler must stay valid until the process exits.
void handle_signals(const sigset_t& blocked, std::function<void(const siginfo_t&)> handler);
// So that the parent sees the same death that a command died, or would have died.
[[noreturn]] void die_by_signal(int number);

}  // namespace gpuadmit::cli
