// What the tests of core/ share: the shipped classes, real devices, and a ledger with a listener.
#pragma once

#include <gtest/gtest.h>

#include <filesystem>
#include <fstream>
#include <sstream>

#include "core/base/check.h"
#include "core/device/capacity.h"
#include "core/ledger.h"

namespace gpuadmit::core {

using namespace std::chrono_literals;

inline constexpr Bytes kH100Visible = 85017755648;
inline constexpr Bytes kH100Grantable = 81747155019;

inline testing::AssertionResult mentions(std::string_view text, std::string_view part) {
  return testing::AssertionResult(text.find(part) != std::string_view::npos)
         << '"' << text << "\" should mention \"" << part << '"';
}

template <class T>
std::string error_of(const Result<T>& result) {
  return result ? "no error" : result.error().message;
}

// The tests run in the root of the repository.
inline std::vector<ClassFile> shipped_files() {
  std::vector<ClassFile> files;
  for (const auto& folder : std::filesystem::directory_iterator("config/classes")) {
    std::ostringstream text;
    text << std::ifstream(folder.path() / "HARDWARE.toml").rdbuf();
    files.push_back({folder.path().filename(), "(built in)", text.str()});
  }
  return files;
}

inline const ClassCatalog& shipped() {
  static const ClassCatalog catalog = *ClassCatalog::build({}, shipped_files());
  return catalog;
}

inline DiscoveredDevice h100() {
  return {.model_name = "NVIDIA H100 80GB HBM3",
          .nvml_total_bytes = 81559 * kMiB,
          .cuda_total_bytes = kH100Visible,
          .host_total_bytes = 512 * kGiB,
          .facts = {.compute_capability = Capability{9, 0}}};
}

inline DiscoveredDevice t4() {
  return {.model_name = "Tesla T4",
          .nvml_total_bytes = 15360 * kMiB,
          .cuda_total_bytes = 15642329088,
          .facts = {.compute_capability = Capability{7, 5}}};
}

inline DiscoveredDevice gb10() {
  return {.model_name = "NVIDIA GB10",
          .cuda_total_bytes = 130663886848,
          .host_total_bytes = 130663886848,
          .facts = {.compute_capability = Capability{12, 1}, .integrated = true}};
}

inline ProcessId pid(std::uint32_t number) { return {number, 1000 + number}; }

// A GPU process, with its ancestors from the parent up.
inline GpuProcess on_gpu(std::uint32_t number, Bytes bytes,
                         const std::vector<std::uint32_t>& ancestors = {}) {
  GpuProcess process{.id = pid(number), .bytes = bytes, .user = "bob", .name = "python"};
  for (const std::uint32_t ancestor : ancestors) {
    process.ancestors.push_back(pid(ancestor));
  }
  return process;
}

// What a call has been told. Neither member is set while it waits.
struct Answer {
  CallId call_id{};
  std::optional<Grant> grant;
  std::optional<DetailedRefusal> refusal;
  bool abandon_if_unheard = false;

  [[nodiscard]] bool pending() const { return !grant && !refusal; }
  [[nodiscard]] GrantId id() const { return grant.value().id; }
  [[nodiscard]] Bytes bytes() const { return grant ? grant->bytes : 0; }
  [[nodiscard]] std::optional<RefusalReason> reason() const {
    return refusal ? std::optional(refusal->reason) : std::nullopt;
  }
  [[nodiscard]] std::string message() const { return refusal ? refusal->message : "no refusal"; }
  [[nodiscard]] std::string devices() const {
    std::vector<std::string> ids;
    for (const GrantDevice& part : grant ? grant->devices : std::vector<GrantDevice>()) {
      ids.push_back(part.device);
    }
    return join(ids, ",");
  }
};

// Devices are named "0", "1" and so on.
class LedgerFixture : public testing::Test, public LedgerListener {
 protected:
  // `act()->end(...)` is a batch of one event.
  struct Batch {
    LedgerFixture& test;
    Ledger* operator->() const { return test.ledger.get(); }
    ~Batch() { test.ledger->advance(test.now); }
  };
  Batch act() { return {*this}; }

  void start(const Limits& limits = {}) {
    ledger = std::make_unique<Ledger>(limits, ++backend_generation, *this);
  }
  void add(DiscoveredDevice device = h100(), const DeviceSettings& settings = {}) {
    if (!ledger) {
      start();
    }
    device.ordinal = static_cast<std::uint32_t>(records.size());
    Record record = *make_record(device, settings, shipped());
    record.device_health_generation = 1;
    records.push_back(std::make_shared<const Record>(record));
    const DeviceId id = cat(device.ordinal);
    act()->set_record(id, records.back());
    sample({}, id);
    set_health(Health::kHealthy, id);
  }
  void set_health(Health health, const DeviceId& id = "0") {
    act()->set_condition(id, {health, health == Health::kHealthy ? "" : "a test says so"});
  }
  // Whatever the processes leave of the device is free.
  void sample(std::vector<GpuProcess> processes = {}, const DeviceId& id = "0") {
    wanted.erase(id);
    act()->apply_sample(id, {ledger->begin_sample(id), std::nullopt, std::move(processes)});
  }
  void pass(Duration time) {
    now += time;
    if (ledger->next_deadline() <= now) {
      ledger->advance(now);
    }
  }
  // A crash: only what was stored survives, and nothing has been sampled yet.
  void restart() {
    const std::unique_ptr<Ledger> old = std::move(ledger);
    start();
    for (const auto& device : old->devices()) {
      ledger->set_record(device->id, device->record);
    }
    for (const auto& [id, grant] : stored_grants) {
      if (const Request& request = grant.request; grant.ended()) {
        ledger->restore(EndedGrant{id, request.owner.uid, request.request_id, request.fingerprint,
                                   grant.end_cause});
      } else {
        ledger->restore(grant);
      }
    }
    for (const auto& device : old->devices()) {
      ledger->restore(device->id, device->account.processes().attributions());
    }
    for (auto [arrival, waiter] : std::map(stored_waiters)) {
      waiter.calls.clear();
      ledger->restore(waiter);
    }
    act()->restart_clocks(now);
  }

  // With `process` 0 it is bound to none. Without `max_bytes` it asks for one size.
  Answer& ask(std::uint32_t process, Bytes bytes, Request request = {}, Duration wait = {}) {
    request.process = process == 0 ? std::nullopt : std::optional(pid(process));
    request.min_bytes = bytes;
    request.max_bytes = std::max(bytes, request.max_bytes);
    Answer& answer = expect();
    last_status = act()->acquire(answer.call_id, std::move(request), wait, now);
    return answer;
  }
  Answer& wait(std::uint32_t process, Bytes bytes, Request request = {}, Duration time = 1h) {
    return ask(process, bytes, std::move(request), time);
  }
  Answer& resize(const Answer& held, Bytes bytes, Duration wait = {}) {
    Answer& answer = expect();
    last_status = act()->resize(answer.call_id, held.id(), bytes, wait, now);
    return answer;
  }
  void release(const Answer& held) { act()->end(held.id(), {}); }
  [[nodiscard]] DeviceStatus status(const DeviceId& id = "0") const {
    return Ledger::status(*ledger->device(id), 100);
  }
  [[nodiscard]] const Grant& current(const Answer& held) const {
    return ledger->grants().at(held.id());
  }
  [[nodiscard]] std::optional<EndReason> end_of(const Answer& held) const {
    const EndedGrant* ended = ledger->requests().ended(held.id());
    return ended == nullptr ? std::nullopt : std::optional(ended->ending.reason);
  }

  Status store(const Grant& grant, bool /*is_new*/) override {
    if (disk_is_full) {
      ++failed_writes;
      return failure(ErrorCode::kInternal, "the disk is full");
    }
    stored_grants[grant.id] = grant;
    return Done{};
  }
  void changed(const Grant& grant, Change /*change*/) override { stored_grants[grant.id] = grant; }
  void forgotten(GrantId id) override { forgotten_ids.push_back(id); }
  void queued(const Waiter& waiter) override { stored_waiters[waiter.arrival] = waiter; }
  void dequeued(const Waiter& waiter) override { stored_waiters.erase(waiter.arrival); }
  void noticed(const Device& /*device*/, const Use& use) override { news.push_back(use); }
  void wants_sample(const Device& device) override { wanted.insert(device.id); }
  [[nodiscard]] bool can_store() const override { return !disk_is_full; }
  void granted(CallId call_id, const Grant& grant, bool abandon_if_unheard) override {
    Answer& answer = unanswered(call_id);
    answer.grant = grant;
    answer.abandon_if_unheard = abandon_if_unheard;
  }
  void refused(CallId call_id, const Request& /*request*/,
               const DetailedRefusal& refusal) override {
    unanswered(call_id).refusal = refusal;
  }

  std::unique_ptr<Ledger> ledger;
  Instant now = Instant(1h);
  std::uint64_t backend_generation = 0;
  std::vector<std::shared_ptr<const Record>> records;
  Status last_status = Done{};
  bool disk_is_full = false;
  int failed_writes = 0;
  std::map<GrantId, Grant> stored_grants;
  std::map<Arrival, Waiter> stored_waiters;
  std::vector<GrantId> forgotten_ids;
  std::vector<Use> news;
  std::set<DeviceId> wanted;

 private:
  Answer& expect() { return answers_.emplace_back(Answer{CallId{answers_.size()}}); }
  Answer& unanswered(CallId call_id) {
    Answer& answer = answers_.at(static_cast<std::size_t>(call_id));
    EXPECT_TRUE(answer.pending()) << "a call was answered twice";
    return answer;
  }

  std::deque<Answer> answers_;
};

}  // namespace gpuadmit::core
