// The daemon starts its own program as the probe, so the tests' program has to play that part too.
#include <gtest/gtest.h>

#include <csignal>

#include "daemon/probe/child.h"

int main(int argc, char** argv) {
  namespace probe = gpuadmit::probe;
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  if (argc == 2 && (argv[1] == probe::kNvmlChild || argv[1] == probe::kCudaChild)) {
    probe::run_child(argv[1]);
  }
  testing::InitGoogleTest(&argc, argv);
  return RUN_ALL_TESTS();
}
