// Takes signals on a thread, where any code may handle them.
#pragma once

#include <csignal>
#include <functional>
#include <initializer_list>

namespace gpuadmit::cli {

// Blocks these signals, except any that is ignored, as SIGHUP is under nohup. Call it before any
// thread starts.
sigset_t block_signals(std::initializer_list<int> numbers);
// The handler must stay valid until the process exits.
void handle_signals(const sigset_t& blocked, std::function<void(const siginfo_t&)> handler);
// Exits by that signal, so that the parent sees the status that the command itself would give.
[[noreturn]] void die_by_signal(int number);

}  // namespace gpuadmit::cli
