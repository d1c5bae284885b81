// The keys that name users and groups: [access], and a device's `users`.
#pragma once

#include "core/base/toml_reader.h"
#include "daemon/settings/settings.h"

namespace gpuadmit::daemon {

// It must be above 0. Without the key, `span` stays as it is.
void read_duration_or_forever(const core::TomlTable& table, std::string_view key, Duration& span);
void read_access(const core::TomlTable& table, Settings& settings);
core::Users read_users(const core::TomlTable& device, Settings& settings);

}  // namespace gpuadmit::daemon
