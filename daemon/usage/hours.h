// Usage in hourly sums, and how it is added up.
#pragma once

#include <map>
#include <string>

#include "core/base/units.h"
#include "daemon/usage/usage.pb.h"

namespace gpuadmit::usage {

inline constexpr Duration kHour = std::chrono::hours(1);
// In one hour. A job that has a label of its own each time must not fill the disk.
inline constexpr std::size_t kMostLabelsPerUser = 64;
// The name of a sum of all that are past a bound.
inline constexpr const char* kOthers = "(others)";
// The user of a process that the daemon cannot see.
inline constexpr const char* kUnknownUser = "(unknown)";

// GiB and waiters, or the same multiplied by seconds.
struct Amounts {
  double granted = 0;
  double used = 0;
  double ungranted = 0;
  double waited = 0;

  void add(const Amounts& more, double times = 1) {
    *this = {granted + more.granted * times, used + more.used * times,
             ungranted + more.ungranted * times, waited + more.waited * times};
  }
};

Amounts amounts_of(const Hour::Entry& entry);

class HourSums {
 public:
  void add(const std::string& user, const std::string& label, const std::string& device,
           const Amounts& amounts);
  void add(const Hour& hour);
  [[nodiscard]] Hour row() const;

 private:
  using ByDevice = std::map<std::string, Amounts>;
  using ByLabel = std::map<std::string, ByDevice>;
  std::map<std::string, ByLabel> by_user_;
};

// By the number of hours since 1970.
using Hours = std::map<std::int64_t, HourSums>;

}  // namespace gpuadmit::usage
