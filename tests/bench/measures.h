// The measurements that need C++. Each gives its figures by name; times are in microseconds.
#pragma once

#include <algorithm>
#include <chrono>
#include <istream>
#include <map>
#include <stdexcept>
#include <string>
#include <vector>

namespace gpuadmit::bench {

using Figures = std::map<std::string, double>;

// calls.cc
// Each client takes memory and gives it back. `kind` is empty, etcd or redis; any other speaks
// the daemon's API.
Figures time_calls(const std::string& kind, const std::string& address, int clients, int pairs);

// The daemon's answer to such an Acquire, serialized.
std::string typical_answer(const std::string& socket);

// floors.cc
// Serves until killed, with the daemon's transport settings. Every Acquire gets `answer`, and if
// `kind` is committing, every call makes one commit first.
void serve_floor(const std::string& kind, const std::string& socket, const std::string& answer);

// driver_calls.cc
// Once a second until killed. Each GPU has a thread, as it must if one that hangs is to stop no
// other.
void sample_for_ever();

// decisions.cc
Figures time_decisions(int grants);
// A waiter's arrival among so many preemptible grants, of which it recalls a sixteenth.
Figures time_choice(int grants);
Figures time_reservations(const std::string& socket, int threads);

// queue.cc
// The arrival of all the waiters, one event with them in the queue, and their leaving at once.
Figures time_queue(const std::string& shape, int waiters);

// sharing.cc
inline constexpr std::uint32_t kUsers = 200;
// With so many waiters of those users: a grant at once, an arrival, and a grant from the queue.
Figures time_sharing(bool fair_share, int waiters, int rounds);
// How many jobs start until a user's 5 have, which were queued after another's 500.
Figures play_backlog(bool fair_share);

// usage.cc
// So many hours, up to the present one.
Figures write_usage(const std::string& state_dir, int hours);

// trace.cc
// A line has a job's arrival and length in ms, its GPUs, its thousandths of each, and its priority.
// `policy` is default, forever (for the hold) or preemptible. Waits are in hours.
Figures replay_jobs(std::istream& lines, const std::string& policy);

// requests.cc
// A line has a request's arrival and length in ms, and its model. `room` models fit together.
Figures replay_requests(std::istream& lines, int room);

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
