// libFuzzer's entry point. GPUADMIT_FUZZ_TARGET names the target.
#include <algorithm>
#include <cstdint>
#include <cstdlib>

#include "core/base/check.h"
#include "tests/fuzz/targets.h"

namespace {

const gpuadmit::fuzz::Target& chosen_target() {
  const char* name = std::getenv("GPUADMIT_FUZZ_TARGET");
  static const auto all = gpuadmit::fuzz::targets();
  const auto found =
      std::ranges::find(all, name == nullptr ? "" : name, &gpuadmit::fuzz::Target::name);
  gpuadmit::invariant(found != all.end(), "GPUADMIT_FUZZ_TARGET names a target");
  return *found;
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  static const gpuadmit::fuzz::Target& target = chosen_target();
  target.run({reinterpret_cast<const char*>(data), size});
  return 0;
}
