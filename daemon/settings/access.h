// The keys that name users and groups: [access], and a device's `users`.
#pragma once

#include "core/base/toml_reader.h"
#include "daemon/settings/settings.h"

namespace gpuadmit::daemon {

// A duration above 0, or "forever".
void read_span(const core::TomlTable& table, std::string_view key, Duration& span);
void read_access(const core::TomlTable& table, Settings& settings);
core::Users read_users(const core::TomlTable& device, Settings& settings);

}  // namespace gpuadmit::daemon
