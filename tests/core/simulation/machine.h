// What really happens on the simulated host: processes, and the memory that they take.
#pragma once

#include <algorithm>
#include <map>

#include "tests/core/simulation/book.h"

namespace audit {

class Machine {
 public:
  static constexpr std::size_t kMostGpus = 4;

  struct Process {
    Id parent = 0;
    std::array<Bytes, kMostGpus> bytes{};
    std::array<Id, kMostGpus> holder{};  // whose grant it last counted for
  };

  void add_gpu(Bytes total) { memories_.push_back({total}); }
  [[nodiscard]] Bytes free(std::size_t gpu) const { return memories_[gpu].free; }
  // All the bytes ever taken on this GPU that no grant stood behind.
  [[nodiscard]] Bytes taken(std::size_t gpu) const { return memories_[gpu].taken; }
  [[nodiscard]] const std::map<Id, Process>& processes() const { return processes_; }

  [[nodiscard]] Lineage lineage(Id process) const {
    Lineage all{};
    for (Id& ancestor : all) {
      process = ancestor = process == 0 ? 0 : processes_.at(process).parent;
    }
    return all;
  }

  Id spawn(Id parent) {
    const bool is_too_deep = parent != 0 && lineage(parent).back() != 0;
    processes_[++last_process_].parent = is_too_deep ? 0 : parent;
    return last_process_;
  }

  void exit(Id process) {
    for (std::size_t gpu = 0; gpu < memories_.size(); ++gpu) {
      give_back(process, gpu, processes_.at(process).bytes[gpu]);
    }
    processes_.erase(process);
    for (auto& [id, other] : processes_) {
      other.parent = other.parent == process ? 0 : other.parent;
    }
  }

  void give_back(Id process, std::size_t gpu, Bytes bytes) {
    processes_.at(process).bytes[gpu] -= bytes;
    memories_[gpu].free += bytes;
  }

  [[nodiscard]] std::vector<Listed> list(std::size_t gpu) const {
    std::vector<Listed> all;
    for (const auto& [id, process] : processes_) {
      if (process.bytes[gpu] > 0) {
        all.push_back({id, lineage(id), process.bytes[gpu]});
      }
    }
    return all;
  }

  // A grant was made or grown, on a sample read when taken() was this.
  void admitted(std::size_t gpu, Bytes taken_at_sample) {
    memories_[gpu].taken_at_admission = taken_at_sample;
  }

  // What a holder has allocated since the sample may be overrun once it adopts more processes.
  void adopted_beside(std::size_t gpu, Bytes allowance) { memories_[gpu].taken += allowance; }

  // How much more the process may allocate and stay within its holder's grants.
  Bytes room(Id process, std::size_t gpu, const Book& book) {
    const Id holder = book.holder_of({process, lineage(process)});
    Bytes used = 0;
    for (auto& [id, other] : processes_) {
      if (other.bytes[gpu] == 0 && id != process) {
        continue;
      }
      const Id now = book.holder_of({id, lineage(id)});
      // Bytes that leave a holder who may now allocate them again are as good as taken.
      if (now != other.holder[gpu] && book.allowance(other.holder[gpu]) > 0) {
        memories_[gpu].taken += other.bytes[gpu];
      }
      other.holder[gpu] = now;
      used += now == holder ? other.bytes[gpu] : 0;
    }
    return book.allowance(holder) - std::min(used, book.allowance(holder));
  }

  // The promise of a grant is checked here.
  void allocate(Id process, std::size_t gpu, Bytes bytes, const Book& book) {
    const Bytes covered = std::min(bytes, room(process, gpu, book));
    Memory& memory = memories_[gpu];
    require(covered == 0 || covered + book.gpu.kept_free <=
                                memory.free + (memory.taken - memory.taken_at_admission),
            "a worker within its grant is short of more memory than was taken after the sample");
    if (bytes <= memory.free) {
      memory.free -= bytes;
      memory.taken += bytes - covered;
      processes_.at(process).bytes[gpu] += bytes;
    }
  }

  // Use that no process list shows, such as the host's own on a unified device.
  void set_hidden(std::size_t gpu, Bytes bytes) {
    Memory& memory = memories_[gpu];
    bytes = std::min(bytes, memory.hidden + memory.free);
    memory.taken += bytes - std::min(bytes, memory.hidden);
    memory.free = memory.free + memory.hidden - bytes;
    memory.hidden = bytes;
  }

 private:
  struct Memory {
    Bytes free = 0;
    Bytes hidden = 0;
    Bytes taken = 0;
    Bytes taken_at_admission = 0;
  };

  std::vector<Memory> memories_;
  std::map<Id, Process> processes_;
  Id last_process_ = 0;
};

}  // namespace audit
