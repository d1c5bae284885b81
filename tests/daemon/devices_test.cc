// DeviceRegistry, HealthMonitor and Sampler, with a real probe on a simulated machine of three
// GPUs.
#include "daemon/coordinator/sampler.h"
#include "tests/daemon/support.h"

namespace gpuadmit::daemon {

struct Devices : testing::Test {
  Devices() {
    registry.restore(stored, {.backend_generation = 1});
    loop.after_each_batch([this] { sampler.send_samples(); });
    sampler.restart();
    loop.run_until([this] { return sampler.has_first_samples(); });
    registry.serving = true;
    must(writer.commit());
  }
  ~Devices() override {
    sampler.stop();
    loop.run_until([this] { return sampler.probes().empty(); });
  }

  Gpu& gpu(int ordinal) { return *must(registry.select(cat(ordinal))); }
  Health health_of(int ordinal) { return ledger.device(gpu(ordinal).id)->condition.health; }
  std::uint64_t published_generation(int ordinal) {
    registry.publish();
    const auto board = registry.board().read();
    const auto name = std::ranges::find(board->names, gpu(ordinal).id, &core::DeviceName::uuid);
    return board->records.at(static_cast<std::size_t>(name - board->names.begin()))
        ->device_health_generation;
  }
  void sample_all() {
    loop.run_until([this, round = sampler.want_all_samples()] { return sampler.sampled(round); });
  }

  Folder folder;
  TestLoop loop;
  CurrentSettings settings{settings_of("[daemon]\nsample_interval = '1h'")};
  store::State stored;
  std::unique_ptr<store::Store> store = must(store::Store::open(folder.path, stored));
  NullListener listener;
  core::Ledger ledger{{}, 1, listener};
  StateWriter writer{*store};
  EventLog events{settings, *store, ledger, 0};
  DeviceRegistry registry{settings, ledger, *store, writer, events};
  Discovery discovery{settings, ledger, registry, events};
  HealthMonitor health{settings, ledger, registry, events};
  Sampler sampler{loop,      settings, folder.simulate("workstation"), ledger, registry,
                  discovery, health};
};

using DeviceRegistryTest = Devices;
using EventLogTest = Devices;
using HealthMonitorTest = Devices;
using SamplerTest = Devices;

TEST_F(DeviceRegistryTest, EachGpuGetsOneStoredRecord) {
  sample_all();
  must(writer.commit());
  EXPECT_EQ(registry.present().size(), 3U);
  EXPECT_EQ(folder.stored().last_record, 3);
  EXPECT_EQ(must(registry.select(gpu(2).id)), &gpu(2));
  EXPECT_FALSE(registry.select("3"));
}

TEST_F(DeviceRegistryTest, AGenerationIsPublishedOnlyOnceItIsStored) {
  gpu(0).health.declared_reset = "reset";
  {
    const FailingDisk disk;
    gpu(0).health.observe({});
    health.refresh(gpu(0));
  }
  EXPECT_EQ(published_generation(0), 1U);
  EXPECT_EQ(health_of(0), Health::kUnknown);
  health.refresh(gpu(0));
  EXPECT_EQ(published_generation(0), 2U);
  EXPECT_EQ(health_of(0), Health::kHealthy);
  const auto devices = folder.stored().devices;
  EXPECT_EQ(std::ranges::find(devices, gpu(0).id, &store::DeviceState::id)->health.generation, 2U);
}

TEST_F(DeviceRegistryTest, AGpuThatTheDriverDropsStaysOnShow) {
  discovery.update({});
  health.refresh(gpu(0));
  EXPECT_EQ(registry.present().size(), 3U);
  EXPECT_EQ(health_of(0), Health::kUnknown);
}

TEST_F(EventLogTest, AMessageThatIsNotUtf8CanBeReadBack) {
  events.note(v1::Event::ADMIN, LogLevel::kInfo, "", "\xff");
  must(writer.commit());
  EXPECT_EQ(folder.count_events(v1::Event::ADMIN), 1);
}

TEST_F(HealthMonitorTest, AFatalXidFaultsOnlyItsGpu) {
  EXPECT_TRUE(health.observe_xid(gpu(1), 79));
  EXPECT_EQ(health_of(1), Health::kFaulted);
  EXPECT_EQ(health_of(0), Health::kHealthy);
  EXPECT_TRUE(store->has_durable_rows());
}

TEST_F(HealthMonitorTest, AFloodOfApplicationXidsIsHarmlessAndFewAreLogged) {
  for (int i = 0; i < 100; ++i) {
    EXPECT_FALSE(health.observe_xid(gpu(0), 13));
  }
  must(writer.commit());
  EXPECT_EQ(health_of(0), Health::kHealthy);
  EXPECT_GE(folder.count_events(v1::Event::XID), 1);
  EXPECT_LT(folder.count_events(v1::Event::XID), 10);
}

TEST_F(HealthMonitorTest, AnXidIsJudgedByTheCurrentSettings) {
  settings.swap(settings_of("[health]\nfatal_xids = [13]"));
  health.observe_xid(gpu(0), 13);
  EXPECT_EQ(health_of(0), Health::kFaulted);
}

TEST_F(HealthMonitorTest, GoodNewsWaitsForTheRefresh) {
  gpu(0).health.drained = true;
  health.observe(gpu(0), {});
  EXPECT_EQ(health_of(0), Health::kDraining);
  gpu(0).health.drained = false;
  health.observe(gpu(0), {});
  EXPECT_EQ(health_of(0), Health::kDraining);
  health.refresh(gpu(0));
  EXPECT_EQ(health_of(0), Health::kHealthy);
}

TEST_F(SamplerTest, OnlyTheGpuThatIsWantedIsAsked) {
  sampler.want_sample(gpu(1).id);
  sampler.send_samples();
  EXPECT_TRUE(gpu(1).asked_at);
  EXPECT_FALSE(gpu(0).asked_at);
}

TEST_F(SamplerTest, ASampleExpiresByTheCurrentInterval) {
  gpu(0).sampled_at = now() - std::chrono::seconds(10);
  sampler.expire_samples();
  EXPECT_EQ(health_of(0), Health::kHealthy);
  settings.swap(settings_of("[daemon]\nsample_interval = '1s'"));
  sampler.expire_samples();
  EXPECT_EQ(health_of(0), Health::kUnknown);
  sample_all();
  EXPECT_EQ(health_of(0), Health::kHealthy);
}

TEST_F(SamplerTest, ADetachedDaemonHasNoProbe) {
  registry.set_daemon_state({.backend_generation = 1, .detached = true});
  sampler.restart();
  loop.run_until([this] { return sampler.probes().empty(); });
  EXPECT_EQ(health_of(0), Health::kUnknown);
}

}  // namespace gpuadmit::daemon
