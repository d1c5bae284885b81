#include "daemon/usage/hours.h"

namespace gpuadmit::usage {

Amounts amounts_of(const Hour::Entry& entry) {
  return {entry.granted_gib_seconds(), entry.used_gib_seconds(), entry.ungranted_gib_seconds(),
          entry.waited_seconds()};
}

void HourSums::add(const std::string& user, const std::string& label, const std::string& device,
                   const Amounts& amounts) {
  ByLabel& labels = by_user_[user];
  const bool has_room = labels.size() < kMostLabelsPerUser || labels.contains(label);
  (has_room ? labels[label] : labels[kOthers])[device].add(amounts);
}

void HourSums::add(const Hour& hour) {
  for (const Hour::Entry& entry : hour.entries()) {
    add(entry.user(), entry.label(), entry.device(), amounts_of(entry));
  }
}

// The sum of the others comes last, so that reading the row again pushes no label into it.
Hour HourSums::row() const {
  Hour hour;
  for (const bool of_others : {false, true}) {
    for (const auto& [user, labels] : by_user_) {
      for (const auto& [label, devices] : labels) {
        if ((label == kOthers) != of_others) {
          continue;
        }
        for (const auto& [device, amounts] : devices) {
          Hour::Entry& entry = *hour.add_entries();
          entry.set_user(user);
          entry.set_label(label);
          entry.set_device(device);
          entry.set_granted_gib_seconds(amounts.granted);
          entry.set_used_gib_seconds(amounts.used);
          entry.set_ungranted_gib_seconds(amounts.ungranted);
          entry.set_waited_seconds(amounts.waited);
        }
      }
    }
  }
  return hour;
}

}  // namespace gpuadmit::usage
