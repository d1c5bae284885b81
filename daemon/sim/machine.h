// A simulated machine: one mapped file that the stand-in libraries and gpuadmit-sim share.
//
// A process holds a kernel lock on each of its contexts and on each device that it has open. So
// memory and handles vanish when it dies, and its pid shows as each PID namespace would see it.
#pragma once

#include <pthread.h>

#include <array>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "core/device/capability.h"
#include "os/files.h"

namespace gpuadmit::sim {

inline constexpr std::size_t kMaxGpus = 32;
inline constexpr std::size_t kMigSlots = 8;  // in each GPU
inline constexpr std::int64_t kIdleWatts = 70;
// How long the driver remembers that a process has worked.
inline constexpr std::int64_t kWorkRememberedMs = 10'000;

// A string without pointers, which can live in the mapped file.
template <std::size_t kSize>
struct Text {
  std::array<char, kSize> characters{};
  void set(std::string_view text) {
    characters = {};
    text.copy(characters.data(), kSize - 1);
  }
  [[nodiscard]] std::string str() const { return characters.data(); }
};

// The numbers are NVML's.
enum class ComputeMode : std::uint32_t { kDefault = 0, kProhibited = 2, kExclusiveProcess = 3 };
// What a bad driver makes of a call.
enum class Answer : std::uint32_t {
  kTrue,
  kNoPermission,
  kError,
  kAllOnes,
  kFreeAllOnes,
  kDuplicate,
  kNothing
};

// A GPU, or a compute instance of one.
struct Gpu {
  Text<96> name;
  Text<48> uuid;
  Text<32> pci_address;
  Bytes nvml_total = 0;  // 0: NOT_SUPPORTED
  Bytes cuda_total = 0;
  // The driver's terms.
  Bytes context_bytes = 0;
  Bytes kernel_bytes = 0;  // from a context's first launch
  Bytes slack_bytes = 0;   // from its first small allocation
  std::uint32_t per_mille = 0;
  Capability capability;
  std::uint32_t sm_count = 0;
  bool integrated = false;
  bool mig = false;
  bool persistence_mode = false;
  bool present = false;
  ComputeMode compute_mode = ComputeMode::kDefault;
  std::optional<std::uint32_t> numa_node;
  Bytes page_cache = 0;
  Bytes dirty_cache = 0;          // part of that
  std::uint32_t instance_id = 0;  // of the GPU instance, whose compute instances share its memory
  Text<128> next_layout;          // takes effect in the middle of the next sample
  Text<64> bad_function;          // the start of its name
  Answer bad_answer = Answer::kTrue;

  bool lost = false;
  bool hung = false;
  bool samples_hang = false;
  bool launches_hang = false;
  bool reset_required = false;
  bool reset_fails = false;
  std::uint32_t recovery_action = 0;
  std::uint32_t epoch = 0;  // handles from an earlier one stay lost
  // When the energy counter was 0. It starts at the epoch, so that a machine made anew never
  // shows less than a stored figure, which would look like a reset.
  std::int64_t powered_at_ms = 0;
};

enum class Listing : std::uint32_t { kCompute, kComputeAndGraphics, kMps, kUnknownSize, kGraphics };

struct Context {
  bool live = false;
  std::uint32_t gpu = 0;
  std::uint32_t epoch = 0;
  Bytes bytes = 0;
  Listing listing = Listing::kCompute;
  std::int64_t works_until_ms = 0;
};

struct Xid {
  std::uint32_t gpu = 0;  // or an instance
  std::uint32_t number = 0;
};

enum class Driver : std::uint32_t { kLoaded, kNotLoaded, kMismatched, kHung };

struct State {
  std::uint64_t identity = 0;  // a hash of its description and the boot
  pthread_mutex_t mutex{};
  std::uint32_t changes = 0;  // a futex, raised at each change that someone may wait for
  Text<32> driver_version;
  std::int32_t cuda_version = 0;  // 0: cuInit fails
  Text<1024> not_supported;       // NVML functions, each between spaces
  bool wsl = false;               // processes have no sizes, and pids of another system
  Driver driver = Driver::kLoaded;
  Duration init_time{};
  Bytes host_total = 0;
  Bytes host_available = 0;  // with nothing on the GPUs
  Bytes host_use = 0;
  std::uint32_t gpu_count = 0;
  std::array<Gpu, kMaxGpus*(1 + kMigSlots)> gpus;  // then each one's slots for instances
  std::uint64_t xid_count = 0;
  std::array<Xid, 256> xids;
  std::uint32_t contexts_end = 0;
  std::array<Context, 4096> contexts;
};

constexpr std::uint32_t slot_of(std::uint32_t gpu, std::size_t slot) {
  return static_cast<std::uint32_t>(kMaxGpus + gpu * kMigSlots + slot);
}
constexpr bool is_instance(std::uint32_t gpu) { return gpu >= kMaxGpus; }
// A whole GPU is its own.
constexpr std::uint32_t parent_of(std::uint32_t gpu) {
  return is_instance(gpu) ? static_cast<std::uint32_t>((gpu - kMaxGpus) / kMigSlots) : gpu;
}

struct Listed {
  std::uint32_t pid = 0;  // 0 outside the caller's PID namespace
  Context context;
};

class Machine {
 public:
  // Keeps a machine of the same description and boot as it is: GPUs outlive their daemon.
  static Status create(const std::string& directory, const State& description);
  static Result<Machine*> open(const std::string& directory);
  // The machine that the environment names, or null.
  static Machine* current();

  // Hold this for everything below.
  void lock();
  void unlock();

  State& state() { return *state_; }
  void announce_change();
  // Lets go of the lock until a change or the timeout.
  void wait_for_change(Duration timeout);

  // The GPUs that are plugged in, in NVML's order.
  [[nodiscard]] std::vector<std::uint32_t> present() const;
  [[nodiscard]] std::vector<std::uint32_t> instances_of(std::uint32_t gpu) const;
  // With `listings`, only those that are listed in one of these ways.
  std::vector<Listed> contexts_on(std::uint32_t gpu, const std::set<Listing>& listings = {});
  // Clean page cache counts as free, since an allocation drops it.
  Bytes free_bytes(std::uint32_t gpu);
  Bytes clean_cache(std::uint32_t gpu);
  // Whether the compute mode lets one more process make a context.
  bool admits_context(std::uint32_t gpu);
  Bytes host_available();

  // Each fails, as an allocation does, where the memory is not there.
  std::optional<std::uint32_t> make_context(std::uint32_t gpu, Bytes bytes, Listing listing);
  bool resize_context(std::uint32_t context, Bytes bytes);
  void end_context(std::uint32_t context);

  // The device counts as open for as long as the descriptor lives.
  os::Fd open_device(std::uint32_t gpu);
  [[nodiscard]] bool is_open(std::uint32_t gpu) const;
  // What a reset, or a return to the bus, does.
  void reinitialise(std::uint32_t gpu);

  static std::int64_t now_ms();

 private:
  Machine(std::string directory, os::Fd file, State* state)
      : directory_(std::move(directory)), file_(std::move(file)), state_(state) {}
  [[nodiscard]] os::Fd device_file(std::uint32_t gpu) const;

  std::string directory_;
  os::Fd file_;
  State* state_;
};

}  // namespace gpuadmit::sim
