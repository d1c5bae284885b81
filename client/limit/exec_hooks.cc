// Hooks that keep the limit in a child whose environment was replaced, as by `env -i` or a script's
// own LD_PRELOAD. They may run between vfork and exec, and so allocate only on the stack.
#include <alloca.h>
#include <dlfcn.h>
#include <spawn.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "client/limit/environment.h"
#include "client/limit/preload_order.h"

namespace gpuadmit::limit {
namespace {

using Strings = char* const*;
constexpr std::string_view kPreload = "LD_PRELOAD=";

enum Next { kExecve, kExecvpe, kFexecve, kSpawn, kSpawnp, kSystem, kPopen };
constexpr std::array kNames = {"execve",       "execvpe", "fexecve", "posix_spawn",
                               "posix_spawnp", "system",  "popen"};
std::array<std::atomic<void*>, kNames.size()> functions;

void* next(Next which) {
  if (functions[which] == nullptr) {
    functions[which] = dlsym(RTLD_NEXT, kNames[which]);
  }
  return functions[which];
}

// A forked child could find the loader's lock taken.
[[gnu::constructor]] void find_functions() {
  for (const Next which : {kExecve, kExecvpe, kFexecve}) {
    next(which);
  }
}

// What an environment needs to keep the limit.
struct Missing {
  std::size_t count = 0;          // of the entries that it has
  bool variable = false;          // an empty one is not missing: it turns the limit off
  const char* preload = nullptr;  // a value that lacks the library in its place, perhaps ""
};

Missing missing_from(Strings entries) {
  Missing missing{.variable = true, .preload = ""};
  const std::size_t name_length = std::strlen(kVariable);
  bool is_off = !is_limited();
  for (; entries != nullptr && entries[missing.count] != nullptr; ++missing.count) {
    const std::string_view entry = entries[missing.count];
    if (entry.starts_with(kVariable) && entry.data()[name_length] == '=') {
      missing.variable = false;
      is_off = is_off || entry.size() == name_length + 1;
    } else if (entry.starts_with(kPreload)) {
      const char* list = entry.data() + kPreload.size();
      missing.preload = entry_with(list, kLibraryName) < place_in(list) ? nullptr : list;
    }
  }
  if (environment().library == nullptr) {
    missing.preload = nullptr;  // it came from /etc/ld.so.preload, as in a pod
  }
  return is_off ? Missing{} : missing;
}

// Gives `use` the entry for LD_PRELOAD, with the library among the program's own.
auto with_preload(const char* own, const auto& use) {
  const char* library = environment().library;
  const std::size_t place = place_in(own);
  const std::size_t size = kPreload.size() + std::strlen(own) + std::strlen(library) + 2;
  const bool is_last = own[place] == '\0';
  auto* entry = static_cast<char*>(alloca(size));
  char* end = std::copy_n(own, place, stpcpy(entry, kPreload.data()));
  end = stpcpy(stpcpy(end, is_last && place > 0 ? ":" : ""), library);
  stpcpy(stpcpy(end, is_last ? "" : ":"), own + place);
  return use(entry);
}

int with_limit(Strings given, const auto& start) {
  const Missing missing = missing_from(given);
  if (!missing.variable && missing.preload == nullptr) {
    return start(given);
  }
  auto** entries = static_cast<char**>(alloca((missing.count + 3) * sizeof(char*)));
  char** end =
      std::remove_copy_if(given, given + missing.count, entries, [&](std::string_view entry) {
        return missing.preload != nullptr && entry.starts_with(kPreload);
      });
  if (missing.variable) {
    *end++ = const_cast<char*>(environment().entry);
  }
  const auto finish = [&](char* preload) {
    end[0] = preload;
    end[1] = nullptr;
    return start(entries);
  };
  return missing.preload == nullptr ? finish(nullptr) : with_preload(missing.preload, finish);
}

// For the calls that take no environment and start a shell.
void restore_own_environment() {
  const Missing missing = missing_from(environ);
  if (missing.variable) {
    setenv(kVariable, environment().entry + std::strlen(kVariable) + 1, 1);
  }
  if (missing.preload != nullptr) {
    with_preload(missing.preload, [](const char* entry) {
      return setenv("LD_PRELOAD", entry + kPreload.size(), 1);
    });
  }
}

// For execl and its kin. `rest` is left after the null that ends the words.
int with_words(const char* first, va_list& rest, const auto& start) {
  std::size_t count = 0;
  va_list counted;
  va_copy(counted, rest);
  for (const char* word = first; word != nullptr; word = va_arg(counted, const char*)) {
    ++count;
  }
  va_end(counted);
  auto** words = static_cast<char**>(alloca((count + 1) * sizeof(char*)));
  words[0] = const_cast<char*>(first);
  for (std::size_t i = 1; i <= count; ++i) {
    words[i] = va_arg(rest, char*);
  }
  const int result = start(words);
  va_end(rest);
  return result;
}

}  // namespace

// libc's own calls between these functions do not come back to us, so each needs a hook.
// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): glibc's names are reserved
#define GPUADMIT_NEXT(function, which) reinterpret_cast<decltype(&(function))>(next(which))
extern "C" {

int execve(const char* path, Strings words, Strings given) noexcept {
  return with_limit(given,
                    [&](Strings all) { return GPUADMIT_NEXT(execve, kExecve)(path, words, all); });
}
int execvpe(const char* name, Strings words, Strings given) noexcept {
  return with_limit(
      given, [&](Strings all) { return GPUADMIT_NEXT(execvpe, kExecvpe)(name, words, all); });
}
int fexecve(int fd, Strings words, Strings given) noexcept {
  return with_limit(given,
                    [&](Strings all) { return GPUADMIT_NEXT(fexecve, kFexecve)(fd, words, all); });
}
// glibc has it from 2.34 on.
int execveat(int fd, const char* path, Strings words, Strings given, int flags) noexcept {
  return with_limit(given, [&](Strings all) {
    return static_cast<int>(syscall(SYS_execveat, fd, path, words, all, flags));
  });
}
int execv(const char* path, Strings words) noexcept { return execve(path, words, environ); }
int execvp(const char* name, Strings words) noexcept { return execvpe(name, words, environ); }
int execl(const char* path, const char* first, ...) noexcept {
  va_list rest;
  va_start(rest, first);
  return with_words(first, rest, [&](Strings words) { return execv(path, words); });
}
int execlp(const char* name, const char* first, ...) noexcept {
  va_list rest;
  va_start(rest, first);
  return with_words(first, rest, [&](Strings words) { return execvp(name, words); });
}
int execle(const char* path, const char* first, ...) noexcept {
  va_list rest;
  va_start(rest, first);
  return with_words(first, rest,
                    [&](Strings words) { return execve(path, words, va_arg(rest, Strings)); });
}
int posix_spawn(pid_t* pid, const char* path, const posix_spawn_file_actions_t* actions,
                const posix_spawnattr_t* attributes, Strings words, Strings given) {
  return with_limit(given, [&](Strings all) {
    return GPUADMIT_NEXT(posix_spawn, kSpawn)(pid, path, actions, attributes, words, all);
  });
}
int posix_spawnp(pid_t* pid, const char* name, const posix_spawn_file_actions_t* actions,
                 const posix_spawnattr_t* attributes, Strings words, Strings given) {
  return with_limit(given, [&](Strings all) {
    return GPUADMIT_NEXT(posix_spawnp, kSpawnp)(pid, name, actions, attributes, words, all);
  });
}
int system(const char* script) {
  restore_own_environment();
  return GPUADMIT_NEXT(system, kSystem)(script);
}
FILE* popen(const char* script, const char* mode) {
  restore_own_environment();
  return GPUADMIT_NEXT(popen, kPopen)(script, mode);
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

}  // namespace gpuadmit::limit
