// The daemon's log. It goes to stderr from a thread of its own, and drops lines rather than wait.
#pragma once

#include <string_view>

namespace gpuadmit::daemon {

enum class LogLevel { kDebug, kInfo, kWarning, kError };

// Until this is called, nothing is logged. From then on, what libraries print to stderr is logged
// at the debug level, and an exception that nobody catches is logged before the daemon aborts.
void start_log(LogLevel least);
void set_log_level(LogLevel least);
// Waits a short while for the last lines to be written.
void flush_log();
// Writes the reason for exiting straight to stderr.
void report_fatal(std::string_view text);

// The text is made printable, so that it stays one line whatever a label holds.
void log(LogLevel level, std::string_view text);

inline void log_debug(std::string_view text) { log(LogLevel::kDebug, text); }
inline void log_info(std::string_view text) { log(LogLevel::kInfo, text); }
inline void log_warning(std::string_view text) { log(LogLevel::kWarning, text); }
inline void log_error(std::string_view text) { log(LogLevel::kError, text); }

}  // namespace gpuadmit::daemon
