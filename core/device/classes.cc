#include "core/device/classes.h"

#include <algorithm>

#include "core/base/check.h"
#include "core/base/toml_reader.h"

namespace gpuadmit::core {
namespace {

// A class as its own file gives it, before inheritance.
struct Declared {
  const ClassFile* file = nullptr;
  bool shipped = false;
  std::optional<Capability> capability;
  std::optional<DriverTerms> terms;
  std::optional<std::string> parent;
  std::uint32_t parent_line = 0;
};

Result<Declared> declare(const ClassFile& file, bool shipped) {
  const TomlTable root = TomlTable::parse(file.text);
  const TomlTable hardware = root.table("hardware");
  Declared declared{.file = &file,
                    .shipped = shipped,
                    .capability = hardware.version("compute_capability", parse_capability),
                    .parent = hardware.text("inherits"),
                    .parent_line = hardware.line("inherits")};
  if (const auto& error = root.error()) {
    return invalid(
        BudgetError{file.name, error->key, error->line, error->problem}.message(file.path));
  }
  if (root.has("memory") || !declared.parent) {
    const auto terms = DriverTerms::parse(file.name, file.text);
    if (!terms) {
      return invalid(terms.error().message(file.path));
    }
    declared.terms = *terms;
  }
  return declared;
}

auto* declared_as(auto& all, std::string_view name) {
  const auto found =
      std::ranges::find_if(all, [&](const Declared& one) { return one.file->name == name; });
  return found == all.end() ? nullptr : &*found;
}

// Walks the whole ancestry even past the nearest terms, so that every broken link is reported.
Result<DriverTerms> inherit(const std::vector<Declared>& all, const Declared& start) {
  std::optional<DriverTerms> terms = start.terms;
  std::vector<std::string> chain = {start.file->name};
  for (const Declared* child = &start; child->parent;) {
    const Declared* parent = declared_as(all, *child->parent);
    const bool cycle = std::ranges::find(chain, *child->parent) != chain.end();
    chain.push_back(*child->parent);
    if (parent == nullptr || cycle) {
      const std::string problem = cycle ? cat("inheritance cycle: ", printable(join(chain, " -> ")))
                                        : cat("there is no class ", quote(*child->parent));
      return invalid(
          BudgetError{child->file->name, "hardware.inherits", child->parent_line, problem}.message(
              child->file->path));
    }
    terms = terms ? terms : parent->terms;
    child = parent;
  }
  return terms.value();
}

}  // namespace

Result<ClassCatalog> ClassCatalog::build(const std::vector<ClassFile>& admin,
                                         const std::vector<ClassFile>& shipped) {
  std::vector<Declared> all;
  for (const auto* files : {&admin, &shipped}) {
    for (const ClassFile& file : *files) {
      GPUADMIT_ASSIGN(Declared declared, declare(file, files == &shipped));
      if (Declared* hiding = declared_as(all, file.name); hiding == nullptr) {
        all.push_back(std::move(declared));
      } else if (!hiding->capability) {
        // Or else a file that only retunes a class would send its GPUs to the fallback class.
        hiding->capability = declared.capability;
      }
    }
  }
  ClassCatalog catalog;
  for (const Declared& declared : all) {
    GPUADMIT_ASSIGN(const DriverTerms terms, inherit(all, declared));
    catalog.classes_.push_back({declared.file->name, declared.capability, terms, declared.shipped});
  }
  return catalog;
}

Result<DeviceClass> ClassCatalog::named(std::string_view name) const {
  std::vector<std::string_view> names;
  for (const DeviceClass& one : classes_) {
    if (one.name == name) {
      return one;
    }
    names.push_back(one.name);
  }
  return invalid("there is no class ", quote(name), "; the nearest is ",
                 quote(nearest(name, names)));
}

Result<DeviceClass> ClassCatalog::match(std::optional<Capability> capability,
                                        bool integrated) const {
  const DeviceClass* found = nullptr;
  for (const DeviceClass& one : classes_) {
    if (!capability || one.capability != capability) {
      continue;
    }
    if (found == nullptr) {
      found = &one;
    } else if (found->shipped == one.shipped && found->terms != one.terms) {
      return invalid("classes ", quote(found->name), " and ", quote(one.name),
                     " both have compute_capability ", format_capability(*capability),
                     "; choose one with the setting `class`");
    }
  }
  return found != nullptr ? *found : named(integrated ? "unified" : "discrete");
}

}  // namespace gpuadmit::core
