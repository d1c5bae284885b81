#include "client/limit/records.h"

#include <array>

#include "client/limit/lock.h"

namespace gpuadmit::limit {
namespace {

constexpr unsigned kBucketBits = 14;

Mutex mutex;
std::array<Record*, 1U << kBucketBits> buckets;
std::uint64_t serial = 0;

Record*& bucket_of(std::uint64_t key) {
  return buckets[(key * 0x9e3779b97f4a7c15) >> (64 - kBucketBits)];
}

Record** link_to(Record** link, Kind kind, std::uint64_t key) {
  while (*link != nullptr && ((*link)->kind != kind || (*link)->key != key)) {
    link = &(*link)->next;
  }
  return link;
}

// Null at the end of a bucket.
Record* unlink(Record** link) {
  Record* found = *link;
  if (found != nullptr) {
    *link = std::exchange(found->next, nullptr);
  }
  return found;
}

}  // namespace

Record* insert(Record* record) {
  const Lock lock(mutex);
  Record*& bucket = bucket_of(record->key);
  const bool is_unique = record->kind < Kind::kBlock;
  Record* stale = is_unique ? unlink(link_to(&bucket, record->kind, record->key)) : nullptr;
  record->serial = ++serial;
  record->next = std::exchange(bucket, record);
  return stale;
}

Record* find(Kind kind, std::uint64_t key, Record* previous) {
  const Lock lock(mutex);
  return *link_to(previous == nullptr ? &bucket_of(key) : &previous->next, kind, key);
}

Record* take(Kind kind, std::uint64_t key) {
  const Lock lock(mutex);
  return unlink(link_to(&bucket_of(key), kind, key));
}

void take(const Record* record) {
  const Lock lock(mutex);
  Record** link = &bucket_of(record->key);
  while (*link != nullptr && *link != record) {
    link = &(*link)->next;
  }
  unlink(link);
}

Record* take_each(Kind kind, std::uint64_t key, Record* taken) {
  while (Record* one = take(kind, key)) {
    one->next = std::exchange(taken, one);
  }
  return taken;
}

Record* take_all(const Record& like, bool (*matches)(const Record& one, const Record& like),
                 Record* taken) {
  const Lock lock(mutex);
  for (Record*& bucket : buckets) {
    for (Record** link = &bucket; *link != nullptr;) {
      if (Record* one = *link; matches(*one, like)) {
        *link = std::exchange(one->next, std::exchange(taken, one));
      } else {
        link = &one->next;
      }
    }
  }
  return taken;
}

std::uint64_t last_serial() {
  const Lock lock(mutex);
  return serial;
}

void reset_records_in_child() {
  mutex = {};
  if (std::exchange(serial, 0) != 0) {
    buckets.fill(nullptr);
  }
}

}  // namespace gpuadmit::limit
