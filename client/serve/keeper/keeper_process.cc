#include "client/serve/keeper/keeper_process.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/wait.h>

#include <boost/asio/posix/stream_descriptor.hpp>
#include <csignal>
#include <deque>

#include "client/cli/commands.h"
#include "client/serve/keeper/channel.h"
#include "client/serve/keeper/ports.h"
#include "core/base/check.h"
#include "os/spawn.h"
#include "os/unix_socket.h"

namespace gpuadmit::serve {
namespace {

using Descriptor = asio::posix::stream_descriptor;

constexpr std::size_t kLastLines = 20;
constexpr std::size_t kLongestLine = 2000;

class KeeperProcess : public Keeper {
 public:
  KeeperProcess(asio::io_context& io, Model& model, pid_t pid, std::uint16_t port, os::Fd channel,
                os::Fd pipe, std::function<void(const std::string&)> on_line)
      : model_(model),
        pid_(pid),
        port_(port),
        channel_(io, channel.release()),
        pipe_(io, pipe.release()),
        on_line_(std::move(on_line)) {
    await(channel_, &KeeperProcess::read_report);
    await(pipe_, &KeeperProcess::follow_output);
  }

  // A keeper whose channel is full has stopped reading, and would never give its memory back.
  void order(const Order& order) override {
    if (!send_on(channel_.native_handle(), order, MSG_DONTWAIT) && errno == EAGAIN) {
      kill(pid_, SIGKILL);
    }
  }
  void stop() override { shutdown(channel_.native_handle(), SHUT_WR); }
  [[nodiscard]] std::uint16_t port() const override { return port_; }

  std::string output() override {
    read_output();
    std::vector<std::string> lines(last_.begin(), last_.end());
    lines.insert(lines.end(), partial_.empty() ? 0 : 1, printable(partial_));
    return join(lines, "\n");
  }

 private:
  void await(Descriptor& source, void (KeeperProcess::*then)()) {
    source.async_wait(Descriptor::wait_read,
                      [this, then, alive = std::weak_ptr(alive_)](const error_code& error) {
                        if (!error && !alive.expired()) {
                          (this->*then)();
                        }
                      });
  }

  void read_report() {
    if (pollfd waiting{channel_.native_handle(), POLLIN}; poll(&waiting, 1, 0) <= 0) {
      return await(channel_, &KeeperProcess::read_report);
    }
    const auto report = receive_on<Report>(channel_.native_handle());
    read_output();
    if (report) {
      await(channel_, &KeeperProcess::read_report);
      return model_.on_report(*report, now());
    }
    // A keeper that was killed has left its engine. Until it is reaped, the group's id is its own.
    kill(-pid_, SIGKILL);
    kill(pid_, SIGKILL);
    TEMP_FAILURE_RETRY(waitpid(pid_, nullptr, 0));
    end_line();
    model_.on_keeper_exit(now());  // destroys this
  }

  void follow_output() {
    if (read_output()) {
      await(pipe_, &KeeperProcess::follow_output);
    }
  }

  // As much as a pipe holds. Returns false at its end.
  bool read_output() {
    std::array<char, 64 * kKiB> block;
    const ssize_t count = read(pipe_.native_handle(), block.data(), block.size());
    for (const char letter : std::string_view(block.data(), count > 0 ? std::size_t(count) : 0)) {
      // A progress bar ends its lines with a carriage return.
      if (letter == '\n' || letter == '\r') {
        end_line();
      } else if (partial_.size() < kLongestLine) {
        partial_ += letter == '\t' ? ' ' : letter;
      }
    }
    return count != 0;
  }

  void end_line() {
    if (!partial_.empty()) {
      on_line_(last_.emplace_back(printable(std::exchange(partial_, {}))));
    }
    if (last_.size() > kLastLines) {
      last_.pop_front();
    }
  }

  Model& model_;
  const pid_t pid_;
  const std::uint16_t port_;
  Descriptor channel_;
  Descriptor pipe_;
  const std::function<void(const std::string&)> on_line_;
  std::string partial_;
  std::deque<std::string> last_;
  // A handler may be queued already when this is destroyed.
  const std::shared_ptr<bool> alive_ = std::make_shared<bool>();
};

}  // namespace

Result<std::unique_ptr<Keeper>> spawn_keeper(asio::io_context& io, const std::string& socket,
                                             Model& model, Start start,
                                             std::function<void(const std::string&)> on_line) {
  GPUADMIT_ASSIGN(const std::uint16_t port, choose_port());
  start.set_port(port);
  GPUADMIT_ASSIGN(auto channel, os::socket_pair(SOCK_SEQPACKET));
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) {
    return os::system_error("pipe");
  }
  os::Fd reader(ends[0]);
  const os::Fd writer(ends[1]);
  fcntl(reader.get(), F_SETFL, O_NONBLOCK);

  // /proc/self/exe is this very program, even when an upgrade has replaced its file.
  os::Command command{.arguments = {cli::kModelKeeper, socket},
                      .program = "/proc/self/exe",
                      .redirect = {{STDIN_FILENO, channel[1].get()},
                                   {STDOUT_FILENO, writer.get()},
                                   {STDERR_FILENO, writer.get()}}};
  // A Ctrl-C is for `serve`, which lets requests finish.
  command.detaches = true;
  // The keeper has them too, since it reads the engine's settings from them.
  for (const std::string& entry : start.environment()) {
    const std::size_t equals = entry.find('=');
    command.environment[entry.substr(0, equals)] =
        cli::substitute(entry.substr(equals + 1), {{"port", cat(port)}});
  }
  GPUADMIT_ASSIGN(const pid_t pid, os::spawn(command));
  std::unique_ptr<Keeper> keeper = std::make_unique<KeeperProcess>(
      io, model, pid, port, std::move(channel[0]), std::move(reader), std::move(on_line));
  Order order;
  *order.mutable_start() = std::move(start);
  keeper->order(order);
  return keeper;
}

}  // namespace gpuadmit::serve
