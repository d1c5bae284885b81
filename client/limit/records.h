// What the process has allocated, by the address or handle with which it will be freed.
#pragma once

#include <atomic>
#include <cstdlib>
#include <new>

#include "client/limit/account.h"

namespace gpuadmit::limit {

struct Pool;

// A block is the memory of one cuMemCreate. Handles, mappings and an array's tiles keep it alive.
// From kBlock on, several records of a kind can have one key.
enum class Kind { kAddress, kArray, kMapping, kBlock, kHandle, kTiles, kPool, kGraph };

struct Record {
  Kind kind{};
  std::uint64_t key = 0;
  std::size_t gpu = 0;
  Size charged;
  CUcontext context = nullptr;  // whose end frees it
  Pool* pool = nullptr;         // that it is, or takes its memory from
  Record* block = nullptr;      // that it keeps alive
  Bytes length = 0;             // of a mapping, or the most that a graph has allocated at once
  std::atomic<int> holds = 0;   // on a block
  std::uint64_t serial = 0;
  Record* next = nullptr;
};

// Null where there is no memory. The C++ runtime's `new` is not at hand.
template <class T, class... Members>
T* make(Members... members) {
  void* memory = std::malloc(sizeof(T));
  return memory == nullptr ? nullptr : new (memory) T{members...};
}

inline std::uint64_t key_of(const void* handle) { return reinterpret_cast<std::uintptr_t>(handle); }
inline std::uint64_t key_of(std::uint64_t address) { return address; }

// Where the driver has reused a key that only one can have, takes out and returns the old record.
Record* insert(Record* record);
// The newest, or the next after `previous`.
Record* find(Kind kind, std::uint64_t key, Record* previous = nullptr);
Record* take(Kind kind, std::uint64_t key);
void take(const Record* record);
// Adds every record with this key to the list `taken`.
Record* take_each(Kind kind, std::uint64_t key, Record* taken = nullptr);
// The same for those that match `like`.
Record* take_all(const Record& like, bool (*matches)(const Record& one, const Record& like),
                 Record* taken = nullptr);
// Records that are inserted from now on have a larger one.
std::uint64_t last_serial();

void reset_records_in_child();

}  // namespace gpuadmit::limit
