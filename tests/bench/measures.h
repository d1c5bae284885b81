// The measurements that need C++. Each gives its figures by name; times are in microseconds.
#pragma once

#include <algorithm>
#include <chrono>
#include <map>
#include <stdexcept>
#include <string>
#include <vector>

namespace gpuadmit::bench {

using Figures = std::map<std::string, double>;

// calls.cc
// Serves a call that does nothing, with the daemon's transport settings, until killed.
void serve_empty_calls(const std::string& socket);
// Each client takes memory and gives it back. `kind` is empty, gpuadmit, etcd or redis.
Figures time_calls(const std::string& kind, const std::string& address, int clients, int pairs);

// decisions.cc
Figures time_decisions(int grants);
Figures time_releases(int waiters);
Figures time_reservations(const std::string& socket, int threads);

inline void require(bool holds, const std::string& otherwise) {
  if (!holds) {
    throw std::runtime_error(otherwise);
  }
}

template <class Work>
double microseconds_of(Work work) {
  const auto began = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - began)
      .count();
}

inline double percentile(std::vector<double> times, std::size_t percent) {
  std::ranges::sort(times);
  return times.at(times.size() * percent / 100);
}

}  // namespace gpuadmit::bench
