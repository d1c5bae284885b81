// gpuadmit-sim: makes things happen to a simulated machine.
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <functional>
#include <iostream>
#include <numeric>

#include "core/base/check.h"
#include "core/device/selector.h"
#include "daemon/sim/environment.h"
#include "daemon/sim/mig_layout.h"

namespace gpuadmit::sim {
namespace {

using Arguments = std::vector<std::string>;

struct Target {
  Machine& machine;
  const std::string& directory;
  std::uint32_t index = 0;  // of the GPU, for a command that names one
  Arguments words;          // what follows the command and its GPU

  [[nodiscard]] Gpu& device() const { return machine.state().gpus.at(index); }
  [[nodiscard]] Gpu& gpu() const { return machine.state().gpus.at(parent_of(index)); }
};

struct Action {
  std::string_view usage;  // words in [] are optional; with ... there may be any number
  std::string_view help;
  std::function<Status(const Target&)> run;
};

template <class T>
Result<T> choose(const std::string& word, const std::map<std::string, T>& choices) {
  const auto found = choices.find(word);
  if (found == choices.end()) {
    return invalid(quote(word), " is not one of the choices in --help");
  }
  return found->second;
}

Result<std::uint32_t> number(const std::string& word) {
  if (const auto value = parse_integer<std::uint32_t>(word)) {
    return *value;
  }
  return invalid(quote(word), " is not a whole number");
}

std::function<Status(const Target&)> sets(bool Gpu::*flag, bool value) {
  return [=](const Target& target) {
    target.gpu().*flag = value;
    return Done{};
  };
}

Status use(const Target& target) {
  Machine& machine = target.machine;
  GPUADMIT_ASSIGN(const Bytes bytes, parse_size(target.words[0]));
  GPUADMIT_ASSIGN(const Listing listing,
                  choose<Listing>(target.words.size() > 1 ? target.words[1] : "compute",
                                  {{"compute", Listing::kCompute},
                                   {"graphics", Listing::kComputeAndGraphics},
                                   {"display", Listing::kGraphics},
                                   {"mps", Listing::kMps},
                                   {"unknown", Listing::kUnknownSize}}));
  const os::Fd device = machine.open_device(target.index);
  const auto context = machine.make_context(target.index, bytes, listing);
  if (!context) {
    return invalid("out of memory: ", format_size(machine.free_bytes(target.index)), " is free");
  }
  machine.unlock();
  std::cout << "ok " << getpid() << std::endl;
  for (std::string line; std::getline(std::cin, line);) {
    const std::scoped_lock lock(machine);
    if (line == "busy" || line == "idle") {
      machine.state().contexts.at(*context).works_until_ms =
          Machine::now_ms() + (line == "busy" ? kForever.count() : 0);
      std::cout << "ok" << std::endl;
      continue;
    }
    const auto size = parse_size(line);
    const bool done = size && machine.resize_context(*context, *size);
    std::cout << (done ? "ok" : size ? "out of memory" : size.error().message) << std::endl;
  }
  while (true) {
    pause();
  }
}

Status xid(const Target& target) {
  State& state = target.machine.state();
  GPUADMIT_ASSIGN(const std::uint32_t value, number(target.words[0]));
  state.xids.at(state.xid_count++ % state.xids.size()) = {target.index, value};
  return Done{};
}

Status recovery_action(const Target& target) {
  GPUADMIT_ASSIGN(target.gpu().recovery_action, number(target.words[0]));
  return Done{};
}

Status restore(const Target& target) {
  target.machine.reinitialise(parent_of(target.index));
  return Done{};
}

Status restart_energy(const Target& target) {
  target.gpu().powered_at_ms = Machine::now_ms();
  return Done{};
}

Status dip_energy(const Target& target) {
  GPUADMIT_ASSIGN(const std::uint32_t joules, number(target.words[0]));
  target.gpu().powered_at_ms += std::int64_t{joules} * 1000 / kIdleWatts;
  return Done{};
}

Status mig(const Target& target) {
  const std::uint32_t gpu = parent_of(target.index);
  if (target.words.size() == 1) {
    return set_layout(target.machine.state(), gpu, target.words[0]);
  }
  GPUADMIT_TRY(choose<bool>(target.words[1], {{"mid-sample", true}}));
  GPUADMIT_TRY(set_layout(*std::make_unique<State>(target.machine.state()), gpu, target.words[0]));
  target.gpu().next_layout.set(target.words[0]);
  return Done{};
}

Status compute_mode(const Target& target) {
  GPUADMIT_ASSIGN(
      target.device().compute_mode,
      choose<ComputeMode>(target.words[0], {{"default", ComputeMode::kDefault},
                                            {"exclusive", ComputeMode::kExclusiveProcess},
                                            {"prohibited", ComputeMode::kProhibited}}));
  return Done{};
}

Status answer(const Target& target) {
  GPUADMIT_ASSIGN(target.device().bad_answer,
                  choose<Answer>(target.words[1], {{"true", Answer::kTrue},
                                                   {"no-permission", Answer::kNoPermission},
                                                   {"error", Answer::kError},
                                                   {"ones", Answer::kAllOnes},
                                                   {"free-ones", Answer::kFreeAllOnes},
                                                   {"duplicate", Answer::kDuplicate},
                                                   {"nothing", Answer::kNothing}}));
  target.device().bad_function.set(target.words[0]);
  return Done{};
}

Status page_cache(const Target& target) {
  GPUADMIT_ASSIGN(const Bytes clean, parse_size(target.words[0]));
  GPUADMIT_ASSIGN(target.gpu().dirty_cache,
                  parse_size(target.words.size() > 1 ? target.words[1] : "0"));
  target.gpu().page_cache = clean + target.gpu().dirty_cache;
  return Done{};
}

Status unhang(const Target& target) {
  target.gpu().hung = target.gpu().samples_hang = target.gpu().launches_hang = false;
  return Done{};
}

Status init_time(const Target& target) {
  GPUADMIT_ASSIGN(target.machine.state().init_time, parse_duration(target.words[0]));
  return Done{};
}

Status host_use(const Target& target) {
  GPUADMIT_ASSIGN(target.machine.state().host_use, parse_size(target.words[0]));
  return Done{};
}

Status driver(const Target& target) {
  State& state = target.machine.state();
  GPUADMIT_ASSIGN(state.driver,
                  choose<Driver>(target.words[0], {{"loaded", Driver::kLoaded},
                                                   {"absent", Driver::kNotLoaded},
                                                   {"mismatched", Driver::kMismatched},
                                                   {"hung", Driver::kHung}}));
  if (target.words.size() > 1) {
    state.driver_version.set(target.words[1]);
  }
  return Done{};
}

Status execute(const Target& target) {
  for (const auto& [name, value] : environment(target.directory)) {
    setenv(name.c_str(), value.value_or("").c_str(), 1);
  }
  Arguments words = target.words;
  std::vector<char*> arguments;
  for (std::string& word : words) {
    if (word != "--" || !arguments.empty()) {
      arguments.push_back(word.data());
    }
  }
  if (arguments.empty()) {
    return invalid("exec needs a command");
  }
  arguments.push_back(nullptr);
  execvp(arguments[0], arguments.data());
  return os::system_error(cat("cannot run ", arguments[0]));
}

std::vector<Action> actions() {
  return {
      {"use GPU SIZE [compute|graphics|display|mps|unknown]",
       "Use SIZE, context included, until killed. A line of stdin is a new size, busy or idle.",
       use},
      {"exec COMMAND...", "Run a program against the stand-in libraries and nvidia-smi.", execute},
      {"xid GPU NUMBER", "Report an Xid.", xid},
      {"recovery-action GPU NUMBER", "Set the recovery action; 0 is none.", recovery_action},
      {"require-reset GPU", "Answer RESET_REQUIRED.", sets(&Gpu::reset_required, true)},
      {"fail-resets GPU", "Make resets fail.", sets(&Gpu::reset_fails, true)},
      {"lose GPU", "Drop the GPU off the bus.", sets(&Gpu::lost, true)},
      {"restore GPU", "Bring it back, initialised anew.", restore},
      {"hang GPU", "Make every call about the GPU block.", sets(&Gpu::hung, true)},
      {"hang-samples GPU", "Block only a call that follows the memory figures in a sample.",
       sets(&Gpu::samples_hang, true)},
      {"hang-launches GPU", "Block only the launch of a kernel.", sets(&Gpu::launches_hang, true)},
      {"unhang GPU", "Let those calls return.", unhang},
      {"init-time TIME", "Make nvmlInit take this long.", init_time},
      {"plug GPU", "Make a GPU with `present = false` appear.", sets(&Gpu::present, true)},
      {"restart-energy GPU", "Restart its energy counter.", restart_energy},
      {"dip-energy GPU JOULES", "Set its energy counter back.", dip_energy},
      {"mig GPU off|LAYOUT [mid-sample]",
       "Divide it, as in 3g.40gb,-,2g.20gb/2: - is a hole, and /2 two compute instances.", mig},
      {"compute-mode GPU default|exclusive|prohibited", "Set the compute mode.", compute_mode},
      {"answer GPU FUNCTION true|no-permission|error|ones|free-ones|duplicate|nothing",
       "Make the NVML functions whose names start so answer badly.", answer},
      {"page-cache GPU CLEAN [DIRTY]", "Put page cache in the memory of a GPU with a numa_node.",
       page_cache},
      {"host-use SIZE", "Take SIZE from MemAvailable, as CPU jobs do.", host_use},
      {"driver loaded|absent|mismatched|hung [VERSION]",
       "Set what a new process finds. An upgrade is `mismatched`, then `loaded VERSION`.", driver},
  };
}

void print_help() {
  std::puts(
      "Makes things happen to the machine of a `gpuadmitd --simulate`.\n"
      "Usage: gpuadmit-sim [--socket PATH] COMMAND\n\n"
      "A GPU is its rank in PCI order, its UUID or its PCI address, or an instance's UUID.\n");
  for (const Action& action : actions()) {
    std::puts(cat("  ", action.usage, "\n      ", action.help).c_str());
  }
}

Result<std::uint32_t> find_gpu(const State& state, const std::string& word) {
  std::vector<core::DeviceName> names;
  for (std::uint32_t gpu = 0; gpu < state.gpu_count; ++gpu) {
    names.push_back({state.gpus.at(gpu).uuid.str(), 0, state.gpus.at(gpu).pci_address.str()});
  }
  for (core::DeviceName& name : names) {
    name.ordinal = static_cast<std::uint32_t>(std::ranges::count_if(
        names, [&](const auto& other) { return other.pci_address < name.pci_address; }));
  }
  std::vector<std::uint32_t> indices(names.size());
  std::iota(indices.begin(), indices.end(), 0);
  for (std::uint32_t slot = kMaxGpus; slot < state.gpus.size(); ++slot) {
    if (state.gpus.at(slot).present) {
      names.push_back({state.gpus.at(slot).uuid.str(), ~0U});
      indices.push_back(slot);
    }
  }
  GPUADMIT_ASSIGN(const std::size_t index, core::select_device(word, names));
  return indices.at(index);
}

Status perform(const Action& action, const std::string& socket, const Arguments& words) {
  const std::vector<std::string_view> shape = split(action.usage, " ");
  const std::size_t least = shape.size() - (shape.back().starts_with('[') ? 1 : 0);
  if (words.size() < least || (words.size() > shape.size() && !shape.back().ends_with("..."))) {
    return invalid("usage: gpuadmit-sim ", action.usage);
  }
  const std::string directory = os::simulation_directory(os::find_socket(socket));
  GPUADMIT_ASSIGN(Machine* const machine, Machine::open(directory));
  const std::scoped_lock lock(*machine);
  const bool names_gpu = shape[1] == "GPU";
  Target target{*machine, directory, 0, {words.begin() + (names_gpu ? 2 : 1), words.end()}};
  if (names_gpu) {
    GPUADMIT_ASSIGN(target.index, find_gpu(machine->state(), words[1]));
  }
  Status done = action.run(target);
  machine->announce_change();
  return done;
}

int run(Arguments words) {
  std::string socket;
  if (words.size() > 2 && words[0] == "--socket") {
    socket = words[1];
    words.erase(words.begin(), words.begin() + 2);
  }
  for (const Action& action : actions()) {
    if (!words.empty() && action.usage.starts_with(words[0] + " ")) {
      const Status done = perform(action, socket, words);
      if (!done) {
        std::cerr << "gpuadmit-sim: " << done.error().message << '\n';
      }
      return done ? 0 : 1;
    }
  }
  print_help();
  return words == Arguments{"--help"} || words == Arguments{"-h"} ? 0 : 2;
}

}  // namespace
}  // namespace gpuadmit::sim

int main(int argc, char** argv) { return gpuadmit::sim::run({argv + 1, argv + argc}); }
