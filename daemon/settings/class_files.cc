#include "daemon/settings/class_files.h"

#include "core/check.h"
#include "core/toml_reader.h"
#include "os/files.h"

namespace gpuadmit::daemon {

Result<std::vector<core::ClassFile>> read_class_files(const std::string& directory) {
  GPUADMIT_ASSIGN(const std::vector<std::string> names, os::list_directory(directory));
  std::vector<core::ClassFile> files;
  for (const std::string& name : names) {
    const std::string folder = cat(directory, "/", name);
    const std::string path = folder + "/HARDWARE.toml";
    if (!os::is_directory(folder)) {
      continue;
    }
    auto text = os::read_file(path, core::kMaxTomlBytes);
    if (text) {
      files.push_back({printable(name), path, *std::move(text)});
    } else if (text.error().code != ErrorCode::kNotFound) {
      return text.error();
    }
  }
  return files;
}

}  // namespace gpuadmit::daemon
