#include "daemon/service/service.h"

#include <csignal>
#include <thread>

#include "core/base/check.h"
#include "daemon/coordinator/coordinator.h"
#include "daemon/metrics/metrics.h"
#include "daemon/process/descriptors.h"
#include "daemon/rpc/server.h"
#include "daemon/service/socket.h"
#include "daemon/service/sole_daemon.h"
#include "daemon/service/systemd.h"
#include "daemon/sim/description.h"
#include "daemon/sim/environment.h"

namespace gpuadmit::daemon {
namespace {

constexpr Duration kStatusPeriod = std::chrono::seconds(2);
constexpr Duration kSystemDaemonCheck = std::chrono::seconds(2);

class Service {
 public:
  Service(const Options& options, const Settings& settings, const probe::Environment& stand_ins,
          ServiceSocket& socket, store::Store& store, store::State stored)
      : socket_(socket), coordinator_(loop_, settings, stand_ins, store, stored) {
    loop_.on_signals({SIGTERM, SIGINT, SIGHUP}, [this](int number) { on_signal(number); });
    loop_.post([this, stored = std::move(stored)]() mutable {
      coordinator_.start(std::move(stored), [this](const Status& status) { on_ready(status); });
    });
    server_.emplace(coordinator_, options.state_dir);
    metrics_ = make_metrics(loop_, coordinator_);
    coordinator_.set_observer(metrics_.get());
    coordinator_.reloader().source = options.config;
    coordinator_.reloader().prepare = [metrics = metrics_](const Settings& next) {
      return metrics->listen(next.metrics_address);
    };
    if (options.is_users_own) {
      system_daemon_timer_->wake_by(now() + kSystemDaemonCheck);
    }
  }

  Status run() {
    GPUADMIT_TRY(metrics_->listen(coordinator_.settings().read()->metrics_address));
    loop_.run(server_->events());
    stopper_.join();
    return outcome_;
  }

 private:
  void on_ready(const Status& status) {
    outcome_ = status;
    loop_.post([this] {
      if (!outcome_) {
        stop();
      } else if (!stopper_.joinable()) {
        server_->start(socket_.take_fd());
        log_info(cat("ready on ", socket_.path(), ": ", coordinator_.reports().summary()));
        notify_systemd("READY=1");
        report_to_systemd();
        is_ready_ = true;
        reload_if_wanted();
      }
    });
  }

  // On the coordinator's loop, so that a ledger that hangs stops feeding the watchdog.
  void report_to_systemd() {
    if (os::environment_variable("NOTIFY_SOCKET").empty()) {
      return;
    }
    const auto period = watchdog_period();
    notify_systemd(cat("STATUS=", coordinator_.reports().summary(), period ? "\nWATCHDOG=1" : ""));
    systemd_timer_->wake_by(now() + std::min(kStatusPeriod, period.value_or(kStatusPeriod)));
  }

  // Before the GPUs are known, a config could not be checked against them.
  void reload_if_wanted() {
    if (is_ready_ && !stopper_.joinable() && std::exchange(wants_reload_, false)) {
      coordinator_.reloader().start("SIGHUP", [](const Status& /*logged*/) {});
    }
  }

  void give_way_to_system_daemon() {
    if (const Status alone = decline_beside_system_daemon(); !alone) {
      outcome_ = alone;
      stop();
    } else {
      system_daemon_timer_->wake_by(now() + kSystemDaemonCheck);
    }
  }

  void on_signal(int number) {
    if (number == SIGHUP) {
      wants_reload_ = true;
      reload_if_wanted();
    } else {
      log_info("stopping");
      stop();
    }
  }

  void stop() {
    if (stopper_.joinable()) {
      return;
    }
    notify_systemd("STOPPING=1");
    coordinator_.close();
    coordinator_.set_observer(nullptr);
    // The loop goes on while the server waits for its last calls.
    stopper_ = std::thread([this] {
      std::ignore = metrics_->listen("");
      server_->stop();
      loop_.post([this] { coordinator_.stop([this] { loop_.stop(); }); });
    });
  }

  ServiceSocket& socket_;
  Loop loop_;
  Coordinator coordinator_;
  std::optional<Server> server_;
  std::shared_ptr<MetricsServer> metrics_;
  std::unique_ptr<Loop::Timer> systemd_timer_ = loop_.timer([this] { report_to_systemd(); });
  std::unique_ptr<Loop::Timer> system_daemon_timer_ =
      loop_.timer([this] { give_way_to_system_daemon(); });
  bool is_ready_ = false;
  bool wants_reload_ = false;
  std::thread stopper_;
  Status outcome_ = Done{};
};

}  // namespace

Status serve(const Options& options) {
  reserve_descriptors();
  GPUADMIT_ASSIGN(const Settings settings, load_settings(options.config));
  std::unique_ptr<sim::State> description;
  if (options.machine) {
    GPUADMIT_ASSIGN(description, sim::load_description(*options.machine));
  }
  start_log(settings.log_level);
  os::Fd sole_claim;
  if (options.is_users_own) {
    GPUADMIT_ASSIGN(sole_claim, become_sole_daemon(options));
  }
  // Clients that come from here on wait in the socket's backlog until the records are frozen.
  GPUADMIT_ASSIGN(ServiceSocket socket, ServiceSocket::open(options.socket));
  store::State stored;
  GPUADMIT_ASSIGN(const auto store, store::Store::open(options.state_dir, stored));
  probe::Environment stand_ins;
  if (description) {
    const std::string directory = os::simulation_directory(socket.path());
    GPUADMIT_TRY(sim::Machine::create(directory, *description));
    stand_ins = sim::environment(directory);
  }
  return Service(options, settings, stand_ins, socket, *store, std::move(stored)).run();
}

}  // namespace gpuadmit::daemon
