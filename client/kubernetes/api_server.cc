#include "client/kubernetes/api_server.h"

#include <curl/curl.h>

#include "client/kubernetes/log.h"
#include "os/files.h"
#include "os/sleep.h"
#include "version.h"

namespace gpuadmit::kubernetes {
namespace {

using namespace std::chrono_literals;

constexpr Duration kCallLimit = 5s;
constexpr std::chrono::seconds kWatchLength = 30min;
constexpr Duration kSlowestRetry = 10s;
constexpr Bytes kLongestReply = 16 * kMiB;
constexpr long kKeepAliveSeconds = 15;

template <class T, class Free>
auto owned(T* pointer, Free* free) {
  invariant(pointer != nullptr, "libcurl has memory");
  return std::unique_ptr<T, Free*>(pointer, free);
}

// As curl_easy_perform, but it can be stopped at once.
CURLcode transfer(CURL* handle, const std::stop_token& stop) {
  const auto multi = owned(curl_multi_init(), curl_multi_cleanup);
  const std::stop_callback wake(stop, [&] { curl_multi_wakeup(multi.get()); });
  curl_multi_add_handle(multi.get(), handle);
  int count = 0;
  while (curl_multi_perform(multi.get(), &count) == CURLM_OK && count > 0 &&
         !stop.stop_requested()) {
    curl_multi_poll(multi.get(), nullptr, 0, Duration(1min).count(), nullptr);
  }
  const CURLMsg* done = curl_multi_info_read(multi.get(), &count);
  const CURLcode code = done == nullptr ? CURLE_ABORTED_BY_CALLBACK : done->data.result;
  curl_multi_remove_handle(multi.get(), handle);
  return code;
}

Error error_of(long status, const std::string& reply, const std::string& token_file) {
  const Result<Object> said = from_json<Object>(reply);
  const std::string message = said ? said->message() : quote(reply);
  switch (status) {
    case 401:
      return failure(ErrorCode::kPermissionDenied, "the API server rejects the token in ",
                     token_file, "; it has expired, or its pod or service account is gone");
    case 403:
      return failure(ErrorCode::kPermissionDenied, "the API server forbids it: ", message);
    case 404:
      return failure(ErrorCode::kNotFound, "the API server says: ", message);
    default:
      return failure(status == 429 || status >= 500 ? kApiAway : ErrorCode::kFailedPrecondition,
                     "the API server answers ", status, ": ", message);
  }
}

}  // namespace

struct ApiServer::Exchange {
  const char* method;
  std::string path;
  std::string body;
  Duration limit;
  // For a watch; otherwise the reply is kept whole. Its first line is "{}", the empty event.
  std::function<void(const std::string&)> on_line;
  std::string reply;
  long status = 0;
  CURL* handle = nullptr;

  static std::size_t receive(char* data, std::size_t /*one*/, std::size_t size, void* self) {
    Exchange& it = *static_cast<Exchange*>(self);
    it.reply.append(data, size);
    while (it.on_line && it.status == 200 && it.reply.find('\n') != std::string::npos) {
      const std::size_t end = it.reply.find('\n');
      it.on_line(it.reply.substr(0, end));
      it.reply.erase(0, end + 1);
    }
    return it.reply.size() > kLongestReply ? 0 : size;
  }

  static std::size_t receive_header(char* data, std::size_t /*one*/, std::size_t size, void* self) {
    Exchange& it = *static_cast<Exchange*>(self);
    curl_easy_getinfo(it.handle, CURLINFO_RESPONSE_CODE, &it.status);
    if (it.on_line && it.status == 200 && std::string_view(data, size) == "\r\n") {
      it.on_line("{}");
    }
    return size;
  }
};

ApiServer::ApiServer(const Options& options, std::stop_token stop)
    : options_(options), stop_(std::move(stop)) {
  invariant(curl_global_init(CURL_GLOBAL_DEFAULT) == CURLE_OK, "libcurl starts");
}

Status ApiServer::perform(Exchange& exchange, const std::stop_token& stop) const {
  const std::string token_file = options_.credentials + "/token";
  const Result<std::string> token = os::read_file(token_file);
  if (!token) {
    return failure(ErrorCode::kPermissionDenied, "cannot read the token: ", token.error().message);
  }
  const auto easy = owned(curl_easy_init(), curl_easy_cleanup);
  const auto headers =
      owned(curl_slist_append(nullptr, "Content-Type: application/json"), curl_slist_free_all);
  const auto set = [&](CURLoption option, auto value) {
    curl_easy_setopt(easy.get(), option, value);
  };
  set(CURLOPT_URL, (options_.api_server + exchange.path).c_str());
  set(CURLOPT_CUSTOMREQUEST, exchange.method);
  set(CURLOPT_PROXY, "");
  set(CURLOPT_CAINFO, (options_.credentials + "/ca.crt").c_str());
  set(CURLOPT_CAPATH, nullptr);
  set(CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
  set(CURLOPT_XOAUTH2_BEARER, printable(trim(*token)).c_str());
  set(CURLOPT_HTTPHEADER, headers.get());
  set(CURLOPT_USERAGENT, cat("gpuadmit-kubelet-plugin/", kVersion).c_str());
  set(CURLOPT_NOSIGNAL, 1L);
  set(CURLOPT_CONNECTTIMEOUT_MS, static_cast<long>(kCallLimit.count()));
  set(CURLOPT_TIMEOUT_MS, static_cast<long>(exchange.limit.count()));
  set(CURLOPT_TCP_KEEPALIVE, 1L);
  set(CURLOPT_TCP_KEEPIDLE, kKeepAliveSeconds);
  set(CURLOPT_TCP_KEEPINTVL, kKeepAliveSeconds);
  set(CURLOPT_WRITEFUNCTION, &Exchange::receive);
  set(CURLOPT_WRITEDATA, &exchange);
  set(CURLOPT_HEADERFUNCTION, &Exchange::receive_header);
  set(CURLOPT_HEADERDATA, &exchange);
  if (!exchange.body.empty()) {
    set(CURLOPT_POSTFIELDS, exchange.body.c_str());
  }
  exchange.handle = easy.get();
  if (const CURLcode code = transfer(easy.get(), stop); code != CURLE_OK) {
    return failure(kApiAway, "no answer from the API server at ", options_.api_server, ": ",
                   curl_easy_strerror(code));
  }
  if (exchange.status / 100 != 2) {
    return error_of(exchange.status, exchange.reply, token_file);
  }
  return Done{};
}

Result<std::string> ApiServer::call(const char* method, const std::string& path,
                                    const std::string& body) const {
  Exchange exchange{method, path, body, kCallLimit};
  GPUADMIT_TRY(perform(exchange, stop_));
  return exchange.reply;
}

std::jthread ApiServer::watch(std::string path, std::function<void(const Event&)> on_event) const {
  return std::jthread([this, path = std::move(path),
                       on_event = std::move(on_event)](const std::stop_token& stop) {
    FailureLog failures("watching " + path);
    Duration pause{};
    while (os::sleep_for(pause, stop)) {
      pause = std::clamp<Duration>(2 * pause, 500ms, kSlowestRetry);
      const std::string query =
          cat("&watch=1&resourceVersion=0&timeoutSeconds=", kWatchLength.count());
      Exchange exchange{"GET", path + query, "", kWatchLength + kCallLimit};
      exchange.on_line = [&](const std::string& line) {
        if (const Result<Event> event = from_json<Event>(line); event && event->type() != "ERROR") {
          failures.note(event);
          on_event(*event);
        }
      };
      const auto began = std::chrono::steady_clock::now();
      if (const Status status = perform(exchange, stop); !stop.stop_requested()) {
        failures.note(status);
      }
      pause = std::chrono::steady_clock::now() - began > kSlowestRetry ? Duration() : pause;
    }
  });
}

}  // namespace gpuadmit::kubernetes
