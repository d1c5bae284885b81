#include "daemon/metrics/metrics.h"

#include <prometheus/counter.h>
#include <prometheus/exposer.h>
#include <prometheus/gauge.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>

#include <future>

#include "core/base/check.h"
#include "daemon/coordinator/coordinator.h"

namespace gpuadmit::daemon {
namespace {

using prometheus::Labels;
using prometheus::Registry;

constexpr Duration kScrapeTimeout = std::chrono::seconds(2);

// The gauges are made anew from the status at each scrape, so they cannot drift from it.
class Gauges : public prometheus::Collectable {
 public:
  Gauges(Loop& loop, Coordinator& coordinator) : loop_(loop), coordinator_(coordinator) {}

  std::vector<prometheus::MetricFamily> Collect() const override {
    const auto promise = std::make_shared<std::promise<v1::GetStatusResponse>>();
    auto future = promise->get_future();
    loop_.post([promise, &coordinator = coordinator_] {
      v1::GetStatusResponse status;
      coordinator.reports().fill_status(status,
                                        coordinator.settings().read()->most_users_in_metrics);
      promise->set_value(std::move(status));
    });
    Registry registry;
    if (future.wait_for(kScrapeTimeout) == std::future_status::ready) {
      describe(future.get(), registry);
    }
    return registry.Collect();
  }

 private:
  template <class Number>
  static void set(Registry& registry, const char* name, const char* help, const Labels& labels,
                  Number value) {
    prometheus::BuildGauge()
        .Name(cat("gpuadmit_", name))
        .Help(help)
        .Register(registry)
        .Add(labels)
        .Set(static_cast<double>(value));
  }

  static void describe(const v1::DeviceStatus& device, Registry& registry) {
    const auto labels = [&](Labels more) {
      more.insert({{"uuid", device.uuid()}, {"device_ordinal", cat(device.device_ordinal())}});
      return more;
    };
    const std::map<std::string, Bytes> states = {
        {"capacity", device.capacity_bytes()},   {"driver", device.driver_bytes()},
        {"grantable", device.grantable_bytes()}, {"granted", device.granted_bytes()},
        {"used", device.used_bytes()},           {"context", device.context_bytes()},
        {"overrun", device.overrun_bytes()},     {"orphan", device.orphan_bytes()},
        {"foreign", device.foreign_bytes()},     {"held_back", device.held_back_bytes()},
        {"free", device.free_bytes()},           {"available", device.available_bytes()}};
    for (const auto& [state, bytes] : states) {
      set(registry, "device_bytes", "A device's memory by state, as in the status. States overlap.",
          labels({{"state", state}}), bytes);
    }
    for (const auto health : {v1::DeviceStatus::HEALTHY, v1::DeviceStatus::DRAINING,
                              v1::DeviceStatus::UNKNOWN, v1::DeviceStatus::FAULTED}) {
      set(registry, "device_health", "1 for the state that the device is in.",
          labels({{"health", v1::DeviceStatus::Health_Name(health)}}), device.health() == health);
    }
    set(registry, "device_health_generation", "Goes up when the device is reset.", labels({}),
        device.device_health_generation());
  }

  static void describe(const v1::UserStatus& user, Registry& registry) {
    std::map<std::string, Bytes> states = {{"granted", user.granted_bytes()},
                                           {"used", user.used_bytes()},
                                           {"ungranted", user.ungranted_bytes()}};
    if (user.has_quota_bytes()) {
      states["quota"] = user.quota_bytes();
    }
    for (const auto& [state, bytes] : states) {
      set(registry, "user_bytes", "A user's memory over all devices, by state, and the quota.",
          {{"user", user.user()}, {"state", state}}, bytes);
    }
    set(registry, "user_grants", "A user's live grants.", {{"user", user.user()}},
        user.grant_count());
    set(registry, "user_waiters", "A user's requests in the queue.", {{"user", user.user()}},
        user.waiter_count());
  }

  void describe(const v1::GetStatusResponse& status, Registry& registry) const {
    const auto published = coordinator_.records().read();
    for (const v1::DeviceStatus& device : status.devices()) {
      for (std::size_t i = 0; i < published->names.size(); ++i) {
        if (published->names[i].uuid == device.uuid() && published->records[i]->install_telemetry) {
          describe(device, registry);
        }
      }
    }
    for (const v1::UserStatus& user : status.users()) {
      describe(user, registry);
    }
    set(registry, "info", "The daemon's version, and whether its GPUs are simulated.",
        {{"version", status.version()}, {"simulated", status.simulated() ? "true" : "false"}}, 1);
    set(registry, "backend_health_generation", "Goes up when the daemon starts.", {},
        status.backend_health_generation());
    set(registry, "grants", "Live grants.", {}, status.grant_count());
    set(registry, "waiters", "Requests in the queue.", {}, status.waiter_count());
    set(registry, "idle_grants", "Grants whose holders say that they are idle.", {},
        status.idle_count());
    set(registry, "recalled_grants", "Grants whose holders are asked to give memory back.", {},
        status.recalled_count());
    set(registry, "late_grants", "Recalled grants that are 10 s or more past their deadline.", {},
        status.late_count());
    for (const v1::Grant& grant : status.recalled_grants()) {
      const v1::Recall& recall = grant.recall();
      set(registry, "recall_late", "For each recalled grant: 1 if its holder is late, or else 0.",
          {{"grant", grant.id()},
           {"user", grant.user()},
           {"name", grant.label().empty() ? grant.process_name() : grant.label()},
           {"for_user", recall.waiter().user()},
           {"for_name", recall.waiter().name()}},
          recall.late());
    }
    set(registry, "driver_failing", "1 while the driver cannot be read.", {},
        !status.driver_problem().empty());
    set(registry, "store_failing", "1 while the state cannot be stored.", {},
        !status.store_problem().empty());
  }

  Loop& loop_;
  Coordinator& coordinator_;
};

// A connection that says nothing takes one of the threads until the timeout.
std::vector<std::string> server_options(const std::string& address) {
  return {"listening_ports", address, "num_threads", "4", "request_timeout_ms", "2000"};
}

class Metrics : public MetricsServer {
 public:
  Metrics(Loop& loop, Coordinator& coordinator)
      : gauges_(std::make_shared<Gauges>(loop, coordinator)) {
    auto& family = prometheus::BuildCounter()
                       .Name("gpuadmit_decisions_total")
                       .Help("Answers to Acquire and Resize: GRANTED, or the refusal's reason.")
                       .Register(*registry_);
    for (int reason = 0; reason <= v1::Refusal::Reason_MAX; ++reason) {
      decisions_.push_back(
          &family.Add({{"reason", reason == 0 ? "GRANTED" : v1::Refusal::Reason_Name(reason)}}));
    }
    auto& recalls = prometheus::BuildCounter()
                        .Name("gpuadmit_recalls_total")
                        .Help("Recalls, by what they are for.")
                        .Register(*registry_);
    for (const char* kind : {"idle", "preemption", "time_limit", "asked"}) {
      recalls_.push_back(&recalls.Add({{"kind", kind}}));
    }
  }

  Status listen(const std::string& address) override {
    const std::scoped_lock lock(mutex_);
    if (address != address_ && !expose(address)) {
      expose(address_);
      return failure(ErrorCode::kFailedPrecondition, "metrics.listen: cannot listen on ", address,
                     "; is another program using that port, or is the address not this host's?");
    }
    address_ = address;
    return Done{};
  }

  void answered(std::optional<RefusalReason> refusal, Seconds waited) override {
    decisions_.at(refusal ? static_cast<std::size_t>(*refusal) : 0)->Increment();
    waits_.Observe(waited.count());
  }
  void decided(Seconds took) override { decision_times_.Observe(took.count()); }
  void recalled(const core::Recall& recall) override {
    recalls_.at(recall.preempts ? static_cast<std::size_t>(recall.cause) : 0)->Increment();
  }
  void became_late() override { late_.Increment(); }

 private:
  // The old server goes first, as the new one may need its port.
  bool expose(const std::string& address) {
    exposer_.reset();
    if (address.empty()) {
      return true;
    }
    try {
      exposer_.emplace(server_options(address));
    } catch (const std::runtime_error&) {
      return false;
    }
    exposer_->RegisterCollectable(registry_);
    exposer_->RegisterCollectable(gauges_);
    return true;
  }

  prometheus::Histogram& histogram(const char* name, const char* help,
                                   const prometheus::Histogram::BucketBoundaries& buckets) {
    return prometheus::BuildHistogram().Name(name).Help(help).Register(*registry_).Add({}, buckets);
  }

  std::shared_ptr<Registry> registry_ = std::make_shared<Registry>();
  std::vector<prometheus::Counter*> decisions_;  // by reason
  std::vector<prometheus::Counter*> recalls_;    // for idleness, and then by RecallCause
  prometheus::Counter& late_ = prometheus::BuildCounter()
                                   .Name("gpuadmit_late_holders_total")
                                   .Help("Recalls whose holders became late.")
                                   .Register(*registry_)
                                   .Add({});
  prometheus::Histogram& waits_ =
      histogram("gpuadmit_wait_seconds", "From a request's arrival to its answer.",
                {0.001, 0.01, 0.1, 1, 10, 60, 300, 900, 3600, 14400});
  prometheus::Histogram& decision_times_ = histogram(
      "gpuadmit_decision_seconds", "The ledger's time over an Acquire, without its commit.",
      {0.000025, 0.00005, 0.0001, 0.00025, 0.001, 0.01, 0.1});
  std::shared_ptr<Gauges> gauges_;
  std::mutex mutex_;
  std::string address_;
  std::optional<prometheus::Exposer> exposer_;
};

}  // namespace

std::unique_ptr<MetricsServer> make_metrics(Loop& loop, Coordinator& coordinator) {
  return std::make_unique<Metrics>(loop, coordinator);
}

}  // namespace gpuadmit::daemon
