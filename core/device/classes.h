// Device classes: inheritance of their driver terms, and which class a device belongs to.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/device/capability.h"
#include "core/device/driver_terms.h"

namespace gpuadmit::core {

struct ClassFile {
  std::string name;
  std::string path;  // for messages
  std::string text;
};

struct DeviceClass {
  std::string name;
  std::optional<Capability> capability;
  DriverTerms terms;
  bool shipped = false;
};

class ClassCatalog {
 public:
  // An admin's class hides a shipped one of the same name, and is matched first.
  static Result<ClassCatalog> build(const std::vector<ClassFile>& admin,
                                    const std::vector<ClassFile>& shipped);

  [[nodiscard]] Result<DeviceClass> named(std::string_view name) const;
  // The class with this capability, or else "discrete" or "unified".
  [[nodiscard]] Result<DeviceClass> match(std::optional<Capability> capability,
                                          bool integrated) const;
  [[nodiscard]] std::size_t size() const { return classes_.size(); }

 private:
  std::vector<DeviceClass> classes_;
};

}  // namespace gpuadmit::core
