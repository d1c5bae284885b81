#include "daemon/settings/class_files.h"

#include "core/base/check.h"
#include "core/base/toml_reader.h"
#include "os/files.h"

namespace gpuadmit::daemon {

namespace {

// A class that is passed over would leave its GPUs with other terms, and nobody would know.
Status check_no_stray_class(const std::string& path) {
  if (lowercase(path).ends_with("/hardware.toml")) {
    return invalid(printable(path), " would not be read; a class is CLASS/HARDWARE.toml");
  }
  return Done{};
}

}  // namespace

Result<std::vector<core::ClassFile>> read_class_files(const std::string& directory) {
  GPUADMIT_ASSIGN(const std::vector<std::string> names, os::list_directory(directory));
  std::vector<core::ClassFile> files;
  for (const std::string& name : names) {
    const std::string folder = cat(directory, "/", name);
    if (!os::is_directory(folder)) {
      GPUADMIT_TRY(check_no_stray_class(folder));
      continue;
    }
    const std::string path = folder + "/HARDWARE.toml";
    auto text = os::read_file(path, core::kMaxTomlBytes);
    if (text) {
      files.push_back({printable(name), path, *std::move(text)});
    } else if (text.error().code != ErrorCode::kNotFound) {
      return text.error();
    } else if (const auto others = os::list_directory(folder)) {
      for (const std::string& other : *others) {
        GPUADMIT_TRY(check_no_stray_class(cat(folder, "/", other)));
      }
    }
  }
  return files;
}

}  // namespace gpuadmit::daemon
