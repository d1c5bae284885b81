// Calls and watches on Kubernetes' API server, with libcurl.
#pragma once

#include <functional>
#include <stop_token>
#include <thread>

#include "client/kubernetes/objects.h"
#include "client/kubernetes/options.h"

namespace gpuadmit::kubernetes {

inline constexpr const char* kResourceApi = "/apis/resource.k8s.io/v1";
// The API server gives no answer, or says that it cannot now.
inline constexpr ErrorCode kApiAway = ErrorCode::kLimitReached;

// Any thread may use it. Each call connects and reads the token anew, since the kubelet rotates
// that.
class ApiServer {
 public:
  ApiServer(const Options& options, std::stop_token stop);

  // kNotFound stands for 404.
  [[nodiscard]] Result<std::string> call(const char* method, const std::string& path,
                                         const std::string& body = "") const;
  // Gives the events of the objects that `path` selects, starting with those that are there, until
  // the thread is destroyed. An empty event comes first on each connection: what happened
  // before it may have been missed.
  [[nodiscard]] std::jthread watch(std::string path,
                                   std::function<void(const Event&)> on_event) const;

 private:
  struct Exchange;
  Status perform(Exchange& exchange, const std::stop_token& stop) const;

  const Options& options_;
  const std::stop_token stop_;
};

}  // namespace gpuadmit::kubernetes
