// Sees to it that the command gets each signal once.
//
// A signal for the wrapper alone, or the keeper alone, must be passed on. One that reaches both was
// sent to the whole process group or service, so the command has it already, and servers take a
// second SIGTERM or SIGINT as the order to quit without finishing their requests.
#pragma once

#include <csignal>

#include "client/cli/run/process_tree.h"

namespace gpuadmit::cli {

// Blocks the signals that are passed on. Call it before the keeper is forked.
sigset_t block_forwarded_signals();
// In the wrapper: tells the keeper of each signal.
void forward_to_keeper(const sigset_t& signals, int channel, pid_t keeper);
// In the keeper. `tree` must last as long as the process.
void forward_to_tree(const sigset_t& signals, int channel, ProcessTree& tree);

}  // namespace gpuadmit::cli
