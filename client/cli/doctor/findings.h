// What `doctor` has found so far, each with its advice.
#pragma once

#include "client/cli/layout.h"
#include "client/cli/output.pb.h"
#include "core/base/text.h"

namespace gpuadmit::cli {

class Findings {
 public:
  using Finding = DoctorOutput::Finding;

  void ok(const char* check, const std::string& message) { add(Finding::OK, check, message, ""); }
  void warn(const char* check, const std::string& message, const std::string& advice) {
    add(Finding::WARNING, check, message, advice);
  }
  void problem(const char* check, const std::string& message, const std::string& advice) {
    add(Finding::PROBLEM, check, message, advice);
    has_problem = true;
  }

  [[nodiscard]] std::string text() const {
    std::string text;
    for (const Finding& finding : output.findings()) {
      constexpr std::size_t kColumn = 9;
      text += wrap_beside(lowercase(Finding::Level_Name(finding.level())),
                          cat(finding.check(), ": ", finding.message()), kColumn);
      text += wrap_beside("", finding.advice(), kColumn);
    }
    return text;
  }

  DoctorOutput output;
  bool has_problem = false;

 private:
  void add(Finding::Level level, const char* check, const std::string& message,
           const std::string& advice) {
    Finding& finding = *output.add_findings();
    finding.set_level(level);
    finding.set_check(check);
    finding.set_message(printable(message));
    finding.set_advice(advice);
  }
};

}  // namespace gpuadmit::cli
