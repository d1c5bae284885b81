// A mutex that needs only libc, for std::lock_guard.
#pragma once

#include <pthread.h>

#include <mutex>

namespace gpuadmit::limit {

class Mutex {
 public:
  void lock() { pthread_mutex_lock(&mutex_); }
  void unlock() { pthread_mutex_unlock(&mutex_); }

 private:
  pthread_mutex_t mutex_ = PTHREAD_MUTEX_INITIALIZER;
};

using Lock = std::lock_guard<Mutex>;

}  // namespace gpuadmit::limit
