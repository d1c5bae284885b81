// Finds the class files: the admin's on disk, and the shipped ones built into the program.
#pragma once

#include "core/device/classes.h"

namespace gpuadmit::daemon {

// Defined in a file that the build writes from config/classes/.
std::vector<core::ClassFile> shipped_classes();
// Each DIRECTORY/CLASS/HARDWARE.toml.
Result<std::vector<core::ClassFile>> read_class_files(const std::string& directory);

}  // namespace gpuadmit::daemon
