#include "daemon/settings/device_settings.h"

#include "core/base/text.h"

namespace gpuadmit::daemon {
namespace {

constexpr std::uint32_t kMostLanesOrStreams = 1'000'000;

template <class Target, class Value>
void overlay(Target& target, const std::optional<Value>& value) {
  if (value) {
    target = *value;
  }
}

std::optional<Bytes> positive_size(const core::TomlTable& table, std::string_view key) {
  const auto bytes = read_size(table, key);
  if (bytes == 0) {
    table.fail(key, "must be above 0");
  }
  return bytes;
}

void read_limit(const core::TomlTable& table, core::MemoryLimit& limit) {
  if (table.is_word("limit", "auto")) {
    limit.explicit_bytes.reset();
  } else {
    overlay(limit.explicit_bytes, positive_size(table, "limit"));
  }
  overlay(limit.headroom_bytes, read_size(table, "headroom"));
  overlay(limit.fallback_bytes, positive_size(table, "fallback"));
  overlay(limit.fraction, table.fraction("fraction"));
  for (const std::string_view key : {"headroom", "fallback", "fraction"}) {
    if (limit.explicit_bytes && table.has(key)) {
      table.fail(key, "has no effect on an explicit limit; remove it, or set limit = \"auto\"");
    }
  }
}

// What is wrong whatever the device. The rest is found when its record is made.
void check(const core::TomlTable& table, const core::DeviceSettings& settings) {
  const auto blame = [&](std::string_view first, std::string_view second) {
    return table.has(first) ? first : second;
  };
  const auto& limit = settings.limit.explicit_bytes;
  const auto& partition = settings.ownership.partition_bytes;
  if (limit && settings.backend_reserve_bytes > *limit) {
    table.fail(blame("backend_reserve", "limit"),
               cat("the backend_reserve of ", format_exact_size(settings.backend_reserve_bytes),
                   " is above the limit of ", format_exact_size(*limit)));
  }
  if (limit && partition && *limit > *partition) {
    table.fail(blame("limit", "partition"),
               cat("the limit is above the partition; the largest value allowed is ", *partition));
  }
  if (settings.lane_count && *settings.lane_count < settings.max_active_attempts) {
    table.fail(blame("lane_count", "max_active_attempts"),
               cat("lane_count (", *settings.lane_count, ") must be at least max_active_attempts (",
                   settings.max_active_attempts, "), since each grant has a lane"));
  }
}

}  // namespace

std::vector<std::string_view> device_keys() {
  return {"limit",       "headroom",         "fallback",
          "fraction",    "partition",        "backend_reserve",
          "chunk_slack", "host_floor",       "max_active_attempts",
          "lane_count",  "stream_pool_size", "install_telemetry",
          "class",       "enabled",          "count_unattributed"};
}

std::optional<Bytes> read_size(const core::TomlTable& table, std::string_view key) {
  const auto bytes = table.size(key);
  // What is not text reads as the empty word.
  if (bytes > 0 && bytes < kMiB && (table.is_word(key, "") || table.is_word(key, cat(*bytes)))) {
    table.fail(key, cat(*bytes, " has no unit; did you mean ", quote(cat(*bytes, "GiB")), " or ",
                        quote(cat(*bytes, "MiB")), "? For bytes, write ", quote(cat(*bytes, "B"))));
  }
  return bytes;
}

core::DeviceSettings read_device_settings(const core::TomlTable& table,
                                          core::DeviceSettings inherited,
                                          const core::ClassCatalog& classes,
                                          const std::string& file) {
  core::DeviceSettings settings = std::move(inherited);
  read_limit(table, settings.limit);
  overlay(settings.ownership.partition_bytes, positive_size(table, "partition"));
  overlay(settings.ownership.count_unattributed, table.boolean("count_unattributed"));
  overlay(settings.backend_reserve_bytes, read_size(table, "backend_reserve"));
  overlay(settings.chunk_slack_bytes, table.size("chunk_slack"));
  overlay(settings.host_floor_bytes, read_size(table, "host_floor"));
  overlay(settings.max_active_attempts, table.count("max_active_attempts", 1, core::kMaxAttempts));
  overlay(settings.lane_count, table.count("lane_count", 1, kMostLanesOrStreams));
  overlay(settings.stream_pool_size, table.count("stream_pool_size", 1, kMostLanesOrStreams));
  overlay(settings.install_telemetry, table.boolean("install_telemetry"));
  overlay(settings.enabled, table.boolean("enabled"));
  if (const auto name = table.text("class")) {
    settings.class_name = name;
    if (const auto found = classes.named(*name); !found) {
      table.fail("class", found.error().message);
    }
  }
  check(table, settings);
  for (const std::string& key : table.keys()) {
    settings.origins[key] = cat(printable(file), ":", table.line(key), ": ", printable(key));
  }
  return settings;
}

std::vector<std::string> keys_that_differ(const core::Record& a, const core::Record& b) {
  std::vector<std::string> keys;
  // clang-format off
#define GPUADMIT_COMPARE(key, member) if (a.member != b.member) { keys.emplace_back(key); }
  GPUADMIT_COMPARE("limit", memory_limit.explicit_bytes)
  GPUADMIT_COMPARE("headroom", memory_limit.headroom_bytes)
  GPUADMIT_COMPARE("fallback", memory_limit.fallback_bytes)
  GPUADMIT_COMPARE("fraction", memory_limit.fraction)
  GPUADMIT_COMPARE("partition", memory_ownership.partition_bytes)
  GPUADMIT_COMPARE("count_unattributed", memory_ownership.count_unattributed)
  GPUADMIT_COMPARE("backend_reserve", backend_reserve_bytes)
  GPUADMIT_COMPARE("chunk_slack", resource_profile.chunk_slack_bytes)
  GPUADMIT_COMPARE("host_floor", resource_profile.host_floor_bytes)
  GPUADMIT_COMPARE("max_active_attempts", max_active_attempts)
  GPUADMIT_COMPARE("lane_count", lane_count)
  GPUADMIT_COMPARE("stream_pool_size", stream_pool_size)
  GPUADMIT_COMPARE("install_telemetry", install_telemetry)
  GPUADMIT_COMPARE("class", resource_profile.class_name)
  GPUADMIT_COMPARE("the class's terms", resource_profile.terms)
#undef GPUADMIT_COMPARE
  // clang-format on
  return keys;
}

}  // namespace gpuadmit::daemon
