// A process as the part of a row that names it, and back.
#pragma once

#include "core/base/process.h"
#include "daemon/store/state.pb.h"

namespace gpuadmit::store {

inline state::Process to_row(const core::ProcessId& in) {
  state::Process out;
  out.set_pid(in.pid);
  out.set_start_ticks(in.start_ticks);
  return out;
}

inline core::ProcessId from_row(const state::Process& in) { return {in.pid(), in.start_ticks()}; }

}  // namespace gpuadmit::store
