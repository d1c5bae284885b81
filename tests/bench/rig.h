// A ledger of eight idle H100s, with no daemon around it.
#pragma once

#include "core/base/text.h"
#include "core/device/capacity.h"
#include "core/ledger.h"
#include "tests/bench/measures.h"

namespace gpuadmit::bench {

class Rig : core::LedgerListener {
 public:
  static constexpr std::uint32_t kDevices = 8;
  static constexpr Bytes kVisible = 85017755648;

  explicit Rig(Bytes context_bytes = kGiB, std::uint32_t attempts = 64) {
    const auto classes = core::ClassCatalog::build(
        {}, {{"discrete", "",
              cat("[memory]\ndriver_fixed_bytes = ", context_bytes,
                  "\ndriver_budget_per_mille = 16\nunified = false\nutil_ceiling = 0.99")}});
    for (std::uint32_t ordinal = 0; ordinal < kDevices; ++ordinal) {
      const auto record = core::make_record({.ordinal = ordinal, .cuda_total_bytes = kVisible},
                                            {.max_active_attempts = attempts}, *classes);
      ledger.set_record(device(ordinal), std::make_shared<const core::Record>(*record));
      ledger.set_condition(device(ordinal), {Health::kHealthy});
    }
    sample();
  }

  // As long as a real UUID, since names are compared.
  static core::DeviceId device(std::uint32_t ordinal) {
    return cat("GPU-", ordinal, "f1c74f9-474a-457c-b143-ccd6c95c1bcd");
  }

  void sample() {
    for (const auto& one : ledger.devices()) {
      ledger.apply_sample(one->id, {ledger.begin_sample(one->id), kVisible});
    }
    ledger.advance(now);
  }

  // Each request comes from a process of its own, whose pid is also the id of its call.
  core::Request request(Bytes bytes) {
    ++count_;
    return {.process = core::ProcessId{count_, 1},
            .min_bytes = bytes,
            .max_bytes = bytes,
            .request_id = cat("request-", count_)};
  }
  std::optional<core::GrantId> acquire(core::Request request, Duration wait = {}) {
    granted_.reset();
    const core::CallId call{request.process.value().pid};
    require(ledger.acquire(call, std::move(request), wait, now).ok(),
            "the ledger rejected a request");
    ledger.advance(now);
    return granted_;
  }

  core::Ledger ledger{{.waiters = 1'000'000, .waiters_per_user = 1'000'000}, 1, *this};
  core::Instant now;
  std::function<void(const core::Grant&)> on_grant;
  std::vector<core::GrantId> recalled;  // since it was last cleared

 private:
  Status store(const core::Grant& /*grant*/, bool /*is_new*/) override { return Done{}; }
  void changed(const core::Grant& grant, core::Change change) override {
    if (change == core::Change::kRecalled) {
      recalled.push_back(grant.id);
    }
  }
  void forgotten(core::GrantId /*ended_grant*/) override {}
  void queued(const core::Waiter& /*waiter*/) override {}
  void dequeued(const core::Waiter& /*waiter*/) override {}
  void noticed(const core::Device& /*device*/, const Use& /*use*/) override {}
  void wants_sample(const core::Device& /*device*/) override {}
  [[nodiscard]] bool can_store() const override { return true; }
  void granted(core::CallId /*call*/, const core::Grant& grant,
               bool /*abandon_if_unheard*/) override {
    granted_ = grant.id;
    if (on_grant) {
      on_grant(grant);
    }
  }
  void refused(core::CallId /*call*/, const core::Request& /*request*/,
               const core::DetailedRefusal& refusal) override {
    require(false, refusal.message);
  }

  std::optional<core::GrantId> granted_;
  std::uint32_t count_ = 0;
};

}  // namespace gpuadmit::bench
