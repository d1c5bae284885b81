// One process's hold on the counter file. It is not safe for threads.
#pragma once

#include <sys/stat.h>

#include "client/limit/counter_file.h"

namespace gpuadmit::limit {

class Counters {
 public:
  // Each does its work once, and returns whether that has succeeded.
  bool open();
  bool take_slot();
  // In a forked child, which has neither the mapping nor the slot.
  void abandon();

  // The rest need the file to be open, and raise() and set() a slot.
  Bytes limit();
  // A damaged count stands for Cell::kMost until its process writes it again, or dies.
  [[nodiscard]] Bytes used_by_others(std::size_t gpu) const;
  void clear_dead_slots(std::size_t gpu);
  // Sets this process's count from `before` to the larger `after`, if the limit allows.
  bool raise(std::size_t gpu, Bytes before, Bytes after);
  void set(std::size_t gpu, Bytes count) { file_->used[gpu][slot_].store(count); }
  void note_refusal(Bytes wanted_by_all) {
    file_->refused.raise(std::min(wanted_by_all, Cell::kMost));
  }

 private:
  [[nodiscard]] std::size_t slots_end() const;
  [[nodiscard]] bool has_descriptor() const;

  CounterFile* file_ = nullptr;
  std::size_t slot_ = kSlots;
  Bytes limit_ = 0;
  int descriptor_ = -1;  // with which it tries the others' locks
  struct stat about_ {};
};

}  // namespace gpuadmit::limit
