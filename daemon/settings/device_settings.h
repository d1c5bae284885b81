// The keys that [defaults] and each [[device]] table share.
#pragma once

#include "core/base/toml_reader.h"
#include "core/device/capacity.h"

namespace gpuadmit::daemon {

std::vector<std::string_view> device_keys();
// Like TomlTable::size, but it asks which unit a small bare number was meant to have.
std::optional<Bytes> read_size(const core::TomlTable& table, std::string_view key);
// `inherited` with the table's keys laid over it.
core::DeviceSettings read_device_settings(const core::TomlTable& table,
                                          core::DeviceSettings inherited,
                                          const core::ClassCatalog& classes,
                                          const std::string& file);
// For two records of one device, made from different settings.
std::vector<std::string> keys_that_differ(const core::Record& a, const core::Record& b);

}  // namespace gpuadmit::daemon
