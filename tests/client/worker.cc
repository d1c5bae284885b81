// A user of the C++ library that obeys one line at a time. tests/harness/workers.py lists them.
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <iostream>
#include <map>
#include <sstream>
#include <thread>

#include "client/client.h"

namespace {

using namespace gpuadmit;
using Words = std::map<std::string, std::string>;

const pid_t first_process = getpid();

std::string answer(const Error& error) {
  const std::map<ErrorCode, std::string> names = {
      {ErrorCode::kInvalidArgument, "InvalidArgument"},
      {ErrorCode::kNotFound, "NotFound"},
      {ErrorCode::kFailedPrecondition, "FailedPrecondition"},
      {ErrorCode::kNoDaemon, "NoDaemon"},
      {ErrorCode::kCancelled, "Cancelled"},
      {ErrorCode::kRefused, "Refused"}};
  std::string text = (names.contains(error.code) ? names.at(error.code) : "Error") + " ";
  for (const char letter : error.message) {
    text += letter == '\n' ? '|' : letter;
  }
  return text;
}

std::string answer(const Failure& failure) {
  std::string text = answer(static_cast<const Error&>(failure));
  if (const auto& refusal = failure.refusal) {
    text += "|reason=" + std::to_string(static_cast<int>(refusal->reason));
    text += refusal->waiting_can_help ? " can_wait" : " cannot_wait";
    for (const DeviceStatus& device : refusal->devices) {
      text += " available=" + std::to_string(device.available_bytes);
    }
  }
  return text;
}

template <class T, class E>
std::string answer(const Result<T, E>& result) {
  return result ? "ok" : answer(result.error());
}

AcquireRequest request_of(const std::string& size, const Words& words) {
  AcquireRequest request{.bytes = *parse_size(size)};
  const auto with = [&](const char* key, auto& field, auto parse) {
    if (words.contains(key)) {
      field = parse(words.at(key));
    }
  };
  const auto text = [](const std::string& word) { return word; };
  const auto flag = [](const std::string&) { return true; };
  const auto time = [](const std::string& word) { return *parse_duration(word); };
  const auto count = [](const std::string& word) {
    return static_cast<std::uint32_t>(std::stoul(word));
  };
  with("max_bytes", request.max_bytes, [](const std::string& word) { return *parse_size(word); });
  with("devices", request.devices, [](const std::string& word) { return std::vector{word}; });
  with("min_capability", request.min_capability,
       [](const std::string& word) { return *parse_capability(word); });
  with("priority", request.priority, [](const std::string& word) { return std::stoi(word); });
  with("gpu_count", request.gpu_count, count);
  with("label", request.label, text);
  with("wait", request.wait, time);
  with("request_id", request.request_id, text);
  with("pid", request.pid, count);
  with("lease_only", request.lease_only, flag);
  with("ttl", request.ttl, time);
  with("processes", request.processes, count);
  with("streams", request.streams, count);
  with("pack", request.pack, flag);
  with("gate", request.gate, flag);
  with("gate_timeout", request.gate_timeout, time);
  with("preemptible", request.preemptible, flag);
  with("grace", request.grace, time);
  with("linger", request.linger, time);
  return request;
}

class Worker {
 public:
  explicit Worker(Duration patience) : client_(Client("", patience)) {}

  std::string obey(const std::string& line) {
    std::istringstream in(line);
    std::string command;
    std::string word;
    in >> command >> word;
    if (command == "acquire") {
      Words words;
      for (std::string pair; in >> pair;) {
        words[pair.substr(0, pair.find('='))] = pair.substr(pair.find('=') + 1);
      }
      return acquire(request_of(word, words));
    }
    if (command == "status") {
      const auto devices = client_->status();
      return devices ? "ok " + std::to_string(devices->at(0).available_bytes) : answer(devices);
    }
    if (command == "parse") {
      const std::string text = line.substr(line.find(word) + word.size() + 1);
      const auto show = [](const auto& parsed, auto number) {
        return parsed ? "ok " + std::to_string(number(*parsed)) : answer(parsed);
      };
      return word == "size" ? show(parse_request_size(text), [](Bytes bytes) { return bytes; })
                            : show(parse_duration(text), [](Duration one) { return one.count(); });
    }
    if (command == "race") {
      return race(std::stoi(word));
    }
    if (command == "fork") {
      return in_a_child(line.substr(command.size() + 1));
    }
    if (command == "drop") {
      grant_.reset();
      return "ok";
    }
    if (command == "unreserve") {
      reservations_.clear();
      return "ok";
    }
    std::string more;
    in >> more;
    if (command == "resize" && !more.empty()) {
      return answer(grant_.value().resize(*parse_size(word), *parse_duration(more),
                                          interruption.get_token()));
    }
    if (command == "idle") {
      return answer(grant_.value().set_idle(*parse_size(word), !more.empty(), 2.5));
    }
    return use(grant_.value(), command, word);
  }

  // A stop that has been requested stays so, and no test acquires after one.
  std::stop_source interruption;

 private:
  std::string acquire(const AcquireRequest& request) {
    auto grant = client_->acquire(request, interruption.get_token());
    if (!grant) {
      return answer(grant);
    }
    grant_ = *std::move(grant);
    std::string text = "ok " + grant_->id() + " " + std::to_string(grant_->bytes());
    for (const GrantDevice& device : grant_->devices()) {
      text += " " + device.uuid + "/" + std::to_string(device.device_ordinal) + "/" +
              std::to_string(device.lane) + "/" + std::to_string(device.visible_bytes);
    }
    return text;
  }

  std::string use(Grant& grant, const std::string& command, const std::string& word) {
    if (command == "release") {
      return answer(grant.release());
    }
    if (command == "resize") {
      return answer(grant.resize(*parse_size(word)));
    }
    if (command == "bytes") {
      return "ok " + std::to_string(grant.bytes());
    }
    if (command == "ready") {
      return answer(grant.mark_ready());
    }
    if (command == "watch") {
      grant.on_revoked([&grant, releases = word == "releasing"](const Ending& why) {
        const std::string done = releases ? "; " + answer(grant.release()) : "";
        std::cerr << "revoked " + std::to_string(static_cast<int>(why.reason)) + " " + why.message +
                         done + "\n";
      });
      return "ok";
    }
    if (command == "busy") {
      return answer(grant.set_busy());
    }
    if (command == "recall") {
      return grant.recall() ? "ok " + std::to_string(grant.recall()->keep_bytes) : "none";
    }
    if (command == "listen") {
      grant.on_recalled([&grant, obeys = word == "obeying"](const Recall& recall) {
        const auto left = recall.deadline - std::chrono::steady_clock::now();
        std::string text = "recalled " + std::to_string(recall.keep_bytes) + " " +
                           recall.waiter.name + (recall.preempts ? " preempts " : " asks ") +
                           std::to_string(std::chrono::round<std::chrono::minutes>(left).count());
        if (obeys) {
          text += "; " +
                  answer(recall.keep_bytes > 0 ? grant.resize(recall.keep_bytes) : grant.release());
        }
        std::cerr << text + "\n";
      });
      return "ok";
    }
    if (command == "reserve") {
      auto reservation = grant.try_reserve(*parse_size(word));
      if (!reservation) {
        return "none";
      }
      reservations_.push_back(*std::move(reservation));
      return "ok";
    }
    if (command == "move") {
      Grant moved = std::move(grant);
      // NOLINTNEXTLINE(bugprone-use-after-move): what is left must be harmless
      const bool inert = !grant.try_reserve(1) && grant.release();
      grant = std::move(moved);
      return inert ? "ok" : "the moved-from grant is alive";
    }
    return command == "hammer" ? hammer(grant) : "no such command";
  }

  // Eight threads reserve thirds of the grant. Returns the most that were held at once.
  static std::string hammer(const Grant& grant) {
    std::atomic<int> held{0};
    std::atomic<int> most{0};
    std::vector<std::jthread> threads(8);
    for (std::jthread& thread : threads) {
      thread = std::jthread([&] {
        for (int round = 1; round <= 200'000; ++round) {
          if (const auto reservation = grant.try_reserve(grant.bytes() / 3)) {
            const int now = ++held;
            for (int seen = most; seen < now && !most.compare_exchange_weak(seen, now);) {
            }
            if (round % 10'000 == 0) {
              std::this_thread::sleep_for(std::chrono::microseconds(100));
            }
            --held;
          }
        }
      });
    }
    threads.clear();
    return "ok " + std::to_string(most);
  }

  // Cancels requests at every stage of their way. Returns how many it caught unfinished.
  std::string race(int rounds) {
    int cancelled = 0;
    for (int round = 0; round < rounds; ++round) {
      std::jthread asker([&](const std::stop_token& stop) {
        const auto grant = client_->acquire({.bytes = kGiB, .wait = kForever}, stop);
        cancelled += grant ? 0 : 1;
      });
      std::this_thread::sleep_for(std::chrono::microseconds(round % 50 * 20));
    }
    return "ok " + std::to_string(cancelled);
  }

  // The child obeys, destroys all that it inherited, and exits as a program does.
  std::string in_a_child(const std::string& line) {
    const pid_t child = fork();
    if (child == 0) {
      std::cout << obey(line) << std::endl;
      reservations_.clear();
      grant_.reset();
      client_.reset();
      std::exit(0);
    }
    int status = 0;
    waitpid(child, &status, 0);
    return "exited " + std::to_string(status);
  }

  std::optional<Client> client_;
  std::vector<Reservation> reservations_;
  std::optional<Grant> grant_;
};

}  // namespace

// A forked child abandons what it inherited, on purpose.
extern "C" int __lsan_is_turned_off() { return getpid() == first_process ? 0 : 1; }

int main(int /*count*/, char** words) {
  sigset_t interrupt;
  sigemptyset(&interrupt);
  sigaddset(&interrupt, SIGINT);
  pthread_sigmask(SIG_BLOCK, &interrupt, nullptr);
  Worker worker(*parse_duration(words[1]));
  std::thread([interrupt, source = worker.interruption]() mutable {
    int number = 0;
    sigwait(&interrupt, &number);
    source.request_stop();
  }).detach();
  for (std::string line; std::getline(std::cin, line);) {
    std::cout << worker.obey(line) << std::endl;
  }
}
