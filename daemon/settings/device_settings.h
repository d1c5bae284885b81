// The keys that [defaults] and each [[device]] table share.
#pragma once

#include "core/capacity.h"
#include "core/toml_reader.h"

namespace gpuadmit::daemon {

// `inherited` with the table's keys laid over it. `own_keys` are allowed too, and left alone.
core::DeviceSettings read_device_settings(const core::TomlTable& table,
                                          core::DeviceSettings inherited,
                                          std::vector<std::string_view> own_keys,
                                          const core::ClassCatalog& classes,
                                          const std::string& file);

}  // namespace gpuadmit::daemon
