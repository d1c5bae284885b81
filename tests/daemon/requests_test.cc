#include "daemon/coordinator/requests.h"

#include <google/protobuf/text_format.h>

#include "tests/daemon/support.h"

namespace gpuadmit::daemon {
namespace {

Result<core::Request> request_of(const std::string& text, bool admin = false,
                                 const Settings& settings = {}) {
  v1::AcquireRequest in;
  EXPECT_TRUE(google::protobuf::TextFormat::ParseFromString(text, &in));
  const Caller caller{.owner = {1000, "alice", false, {20, 30}}, .admin = admin};
  GPUADMIT_ASSIGN(core::Request request,
                  read_request(in, caller, settings,
                               {core::name_of("GPU-aa", 0, {}), core::name_of("GPU-bb", 1, {})}));
  GPUADMIT_TRY(apply_limits(caller, settings, request));
  return request;
}

}  // namespace

TEST(Requests, GetTheirDefaults) {
  const core::Request request = must(request_of("bytes: 5 gate: true"));
  EXPECT_EQ(std::tuple(request.min_bytes, request.max_bytes, request.gpu_count, request.streams),
            std::tuple(5U, 5U, 1U, 1U));
  EXPECT_EQ(request.gate_timeout, std::chrono::minutes(15));
  EXPECT_EQ(request.owner.uid, 1000U);
}

TEST(Requests, NameEachDeviceOnce) {
  EXPECT_EQ(must(request_of("bytes: 1 devices: ['1', 'GPU-bb', '0']")).devices,
            (std::vector<core::DeviceId>{"GPU-aa", "GPU-bb"}));
}

TEST(Requests, AnErrorNamesTheField) {
  const std::map<std::string, std::string> cases = {
      {"", "bytes"},
      {"bytes: 2 max_bytes: 1", "max_bytes"},
      {"bytes: 1 gpu_count: 0", "gpu_count"},
      {"bytes: 1 lease_only: true", "ttl_ms"},
      {"bytes: 1 ttl_ms: 0", "ttl_ms"},
      {"bytes: 1 lease_only: true ttl_ms: 1 pid: 7", "lease_only"},
      {"bytes: 1 gate_timeout_ms: 1", "gate_timeout_ms"},
      {"bytes: 1 devices: '2'", "devices"},
      {"bytes: 1 cgroup: '/a' pid: 7", "cgroup"},
      {"bytes: 1 cgroup: '/a' pods: 'b'", "cgroup"},
      {"bytes: 1 cgroup: '/" + std::string(1024, 'x') + "'", "cgroup"},
      {"bytes: 1 pods: 'my-pod'", "pods"},
      {"bytes: 1 pods: 'b' lease_only: true ttl_ms: 1", "pods"},
      {"bytes: 1 pods: 'b' label: 'x' linger_ms: 1", "linger_ms"},
      {"bytes: 1 min_capability: 'new'", "min_capability"},
      {"share_ppm: 1000001", "share_ppm"},
      {"bytes: 1 share_ppm: 1", "share_ppm"},
      {"auto_size: true", "auto_size"},
      {"auto_size: true label: 'x' max_bytes: 9", "auto_size"},
      {"bytes: 1 pack: true spread: true", "spread"},
      {"bytes: 1 max_time_ms: 0", "max_time_ms"},
      {"bytes: 1 yield_when_idle_ms: 1 lease_only: true ttl_ms: 1", "yield_when_idle_ms"},
      {"bytes: 1 label: '" + std::string(257, 'x') + "'", "label"}};
  for (const auto& [text, field] : cases) {
    const auto request = request_of(text);
    ASSERT_FALSE(request) << text;
    EXPECT_TRUE(request.error().message.starts_with(field + ":")) << request.error().message;
  }
}

TEST(Requests, OnlyAnAdminPassesThePriorityCeiling) {
  EXPECT_EQ(request_of("bytes: 1 priority: 1").error().code, ErrorCode::kPermissionDenied);
  EXPECT_EQ(must(request_of("bytes: 1 priority: 1", true)).priority, 1);
}

TEST(Requests, AUsersOwnCeilingComesBeforeTheHighestOfTheGroups) {
  const auto ceiling = [](const std::string& table) {
    const Settings settings =
        settings_of("[access]\npriority_ceiling = 1\npriority_ceilings = {" + table + "}");
    int highest = 0;
    while (request_of(cat("bytes: 1 priority: ", highest + 1), false, settings)) {
      ++highest;
    }
    return highest;
  };
  EXPECT_EQ(ceiling("1001 = 9, '@40' = 9"), 1);
  EXPECT_EQ(ceiling("'@20' = 3, '@30' = 5"), 5);
  EXPECT_EQ(ceiling("'@20' = 3, 1000 = 0"), 0);
}

TEST(Requests, MaxTimeIsEveryonesDefaultAndOnlyAnAdminMayAskForMore) {
  const Settings settings = settings_of("[access]\nmax_time = '1s'");
  const auto limit = [&](const std::string& text, bool admin) {
    return must(request_of("bytes: 1 " + text, admin, settings)).max_time_ms;
  };
  EXPECT_EQ(limit("", false), 1000U);
  EXPECT_EQ(limit("", true), 1000U);
  EXPECT_EQ(limit("max_time_ms: 7", false), 7U);
  EXPECT_EQ(limit(cat("max_time_ms: ", kForever.count()), true), std::nullopt);
  EXPECT_EQ(limit("pods: '0123456789abcdef0123456789abcdef'", true), std::nullopt);
  EXPECT_FALSE(request_of("bytes: 1 max_time_ms: 1001", false, settings));
}

TEST(Requests, OnlyAnAdminsGateTimeoutIsNotCut) {
  const std::string text = "bytes: 1 gate: true gate_timeout_ms: 7200000";
  EXPECT_EQ(must(request_of(text)).gate_timeout, std::chrono::hours(1));
  EXPECT_EQ(must(request_of(text, true)).gate_timeout, std::chrono::hours(2));
}

// A new field is noticed here without an edit, unless it needs a value of a special form.
TEST(Requests, KeepEveryFieldThroughTheStoreAndCompareItInARepeat) {
  using Field = google::protobuf::FieldDescriptor;
  const std::map<std::string, std::string> special = {
      {"devices", "'1'"},
      {"min_capability", "'9.0'"},
      {"bytes", "2"},
      {"pods", "'0123456789abcdef0123456789abcdef'"}};
  const std::map<std::string, std::string> needs = {{"gate_timeout_ms", "gate: true"},
                                                    {"linger_ms", "label: 'x'"},
                                                    {"auto_size", "label: 'x'"},
                                                    {"explicit_priority", "preemptible: true"}};
  // These say how to answer the call, what to bind or what to leave out, which Admission acts on.
  const std::set<std::string> not_stored = {"wait_ms", "dry_run", "pid", "lease_only",
                                            "accepts_mig"};
  const std::set<std::string> not_compared = {"request_id", "encloses_command", "refuse_deadlock"};
  const auto row_of = [](core::Request request) {
    request.fingerprint = 0;
    return store::row_of(core::Waiter{std::move(request), core::Arrival{1}});
  };
  Folder folder;
  store::State state;
  const auto store = must(store::Store::open(folder.path, state));
  const auto* descriptor = v1::AcquireRequest::descriptor();
  for (int i = 0; i < descriptor->field_count(); ++i) {
    const Field& field = *descriptor->field(i);
    const std::string name(field.name());
    if (not_stored.contains(name)) {
      continue;
    }
    const std::string value = special.contains(name)                      ? special.at(name)
                              : field.cpp_type() == Field::CPPTYPE_BOOL   ? "true"
                              : field.cpp_type() == Field::CPPTYPE_STRING ? "'x'"
                                                                          : "2";
    const std::string base = needs.contains(name) ? needs.at(name) : "";
    const core::Request without = must(request_of(base + " bytes: 1", true));
    const core::Request with = must(request_of(
        cat(base, name == "bytes" || name == "share_ppm" ? " " : " bytes: 1 ", name, ": ", value),
        true));
    EXPECT_NE(row_of(with).value, row_of(without).value) << name << " is not read or not stored";
    EXPECT_EQ(with.fingerprint == without.fingerprint, not_compared.contains(name)) << name;
    must(store->commit({row_of(with)}));
    EXPECT_EQ(row_of(folder.stored().waiters.at(0).request).value, row_of(with).value)
        << name << " is not restored";
  }
}

TEST(Requests, ARetryMayChangeOnlyItsWaitAndItsProcess) {
  const auto print = [](const std::string& text) { return must(request_of(text)).fingerprint; };
  EXPECT_EQ(print("bytes: 1"), print("bytes: 1 wait_ms: 9 pid: 7"));
  for (const char* other : {"bytes: 2", "bytes: 1 label: 'x'", "bytes: 1 devices: '0'"}) {
    EXPECT_NE(print("bytes: 1"), print(other)) << other;
  }
}

}  // namespace gpuadmit::daemon
