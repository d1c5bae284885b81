// A program written against the released C++ library. It must never be adapted to a later one.
#include <gpuadmit/client.h>

#include <future>
#include <iostream>

namespace {

using namespace gpuadmit;
using namespace std::chrono_literals;

template <class... Values>
void say(const Values&... values) {
  const char* gap = "";
  ((std::cout << gap << values, gap = "|"), ...);
  std::cout << std::endl;
}

// The fields are in the order of their numbers in the API.
void say_device(const DeviceStatus& d) {
  say(d.uuid, d.device_ordinal, d.model_name.value(), static_cast<int>(d.health), d.cause,
      d.device_health_generation, d.capacity_bytes, d.driver_bytes, d.grantable_bytes,
      d.granted_bytes, d.used_bytes, d.context_bytes, d.own_context_bytes, d.overrun_bytes,
      d.orphan_bytes, d.foreign_bytes, d.held_back_bytes, d.free_bytes, d.unallocated_bytes,
      d.kept_free_bytes, d.available_bytes, d.limited_by_free, d.free_attempts, d.free_streams,
      d.uses.size(), d.blocked_bytes);
  for (const Use& use : d.uses) {
    say(static_cast<int>(use.kind), use.bytes, use.pid, use.user, use.name, use.grant_id);
  }
}

// The request is on the heap and has no spare byte, so a sanitizer sees a read beyond its end.
void send_and_receive_every_field(const Client& client) {
  for (bool AcquireRequest::*flag : {&AcquireRequest::adopt, &AcquireRequest::lease_only,
                                     &AcquireRequest::pack, &AcquireRequest::gate}) {
    const auto request = std::make_unique<AcquireRequest>(AcquireRequest{1,
                                                                         2,
                                                                         {"3", "three"},
                                                                         Capability{4, 0},
                                                                         5,
                                                                         6,
                                                                         "7",
                                                                         8000ms,
                                                                         "9",
                                                                         10,
                                                                         false,
                                                                         false,
                                                                         13000ms,
                                                                         14,
                                                                         15,
                                                                         false,
                                                                         false,
                                                                         18000ms});
    (*request).*flag = true;
    const auto grant = client.acquire(*request);
    const Refusal& refusal = grant.error().refusal.value();
    say(static_cast<int>(grant.error().code), static_cast<int>(refusal.reason),
        refusal.waiting_can_help, refusal.message, static_cast<int>(refusal.ending.value().reason),
        refusal.ending.value().message);
    for (const DeviceStatus& device : refusal.devices) {
      say_device(device);
    }
  }
  const auto devices = client.status();
  for (const DeviceStatus& device : *devices) {
    say_device(device);
  }
}

void hold_a_grant(const Client& client) {
  std::promise<EndReason> revoked;
  Grant grant = *client.acquire({.bytes = *parse_request_size("1GiB"),
                                 .max_bytes = *parse_size("2GiB"),
                                 .min_capability = *parse_capability("8.0"),
                                 .gpu_count = 2,
                                 .wait = *parse_duration("1m"),
                                 .gate = true});
  grant.on_revoked([&](const Ending& ending) { revoked.set_value(ending.reason); });
  const Bytes granted = grant.bytes();
  say(grant.id(), granted, grant.mark_ready().ok(), grant.resize(3 * kGiB).ok());
  for (const GrantDevice& device : grant.devices()) {
    say(device.uuid, device.device_ordinal, device.lane, device.device_health_generation,
        device.visible_bytes);
  }
  // Reserving is inline code, which shares a counter with the library.
  const std::optional<Reservation> part = grant.try_reserve(2 * kGiB);
  say(part.value().bytes(), grant.try_reserve(2 * kGiB).has_value(),
      grant.resize(kGiB).error().code == ErrorCode::kFailedPrecondition);
  const EndReason reason = revoked.get_future().get();
  say(reason == EndReason::kDeviceFaulted, grant.try_reserve(1).has_value());

  grant = *client.acquire({.bytes = kGiB, .devices = {"2"}});
  const auto never = client.acquire({.bytes = 1024 * kGiB, .devices = {"2"}});
  const Refusal& refusal = never.error().refusal.value();
  say(refusal.reason == RefusalReason::kNeverFits,
      describe(refusal.devices).find(describe(refusal.devices.at(0).uses.at(0))) !=
          std::string::npos,
      grant.release().ok());
  say(format_size(kGiB), format_exact_size(kGiB), format_duration(90min),
      format_capability({9, 0}));
}

}  // namespace

int main(int /*count*/, char** words) {
  const Client client("", 30s);
  if (std::string_view(words[1]) == "fields") {
    send_and_receive_every_field(client);
  } else {
    hold_a_grant(client);
  }
}
