// Plays requests through the policy of `gpuadmit serve` and the ledger, on their own clock.
#include <deque>

#include "client/serve/policy/pool.h"
#include "tests/bench/rig.h"

namespace gpuadmit::bench {
namespace {

using serve::Model;
using serve::Report;

// One GPU, and engines that start and stop in no time.
class Stage : serve::Pool::Host {
 public:
  Stage(const std::set<std::string>& names, Bytes room) {
    const Bytes whole = rig_.ledger.devices()[0]->record->resource_profile.grantable_bytes + kGiB;
    serve::Settings settings;
    settings.wait = kForever;
    for (const std::string& name : names) {
      settings.models.push_back({.name = name});
      settings.models.back().start.set_bytes(whole / room - kGiB);
    }
    rig_.on_grant = [this](const core::Grant& grant) {
      at(rig_.now, [this, id = grant.id, model = pool.find(grant.request.label)] {
        grants_[model] = id;
        Report report;
        report.set_granted("its memory");
        model->on_report(report, rig_.now);
        report.set_ready(true);
        model->on_report(report, rig_.now);
      });
    };
    pool.configure(std::move(settings), rig_.now);
  }

  void at(core::Instant when, std::function<void()> task) { tasks_.emplace(when, std::move(task)); }
  [[nodiscard]] core::Instant now() const { return rig_.now; }

  void play() {
    while (!tasks_.empty() || !rig_.ledger.queue().empty()) {
      const core::Instant next = tasks_.empty() ? core::kNever : tasks_.begin()->first;
      rig_.now = std::max(rig_.now, std::min({next, alarm_, rig_.ledger.next_deadline()}));
      require(rig_.now != core::kNever, "a model waits for ever");
      if (alarm_ <= rig_.now) {
        alarm_ = core::kNever;
        pool.update(rig_.now);
      }
      while (!tasks_.empty() && tasks_.begin()->first <= rig_.now) {
        tasks_.extract(tasks_.begin()).mapped()();
      }
      rig_.sample();
      pass_on_recalls();
    }
  }

  serve::Pool pool{*this};

 private:
  class Keeper : public serve::Keeper {
   public:
    Keeper(Stage& stage, Model& model) : stage_(stage), model_(model) {}

    void order(const serve::Order& order) override {
      stage_.rig_.ledger.set_idle(stage_.grants_.at(&model_),
                                  order.has_offer()
                                      ? std::optional(core::Idle{0, true, order.offer().worth()})
                                      : std::nullopt);
    }
    void stop() override {
      stage_.rig_.ledger.end(stage_.grants_.extract(&model_).mapped(), {});
      stage_.at(stage_.now(),
                [&model = model_, when = stage_.now()] { model.on_keeper_exit(when); });
    }
    [[nodiscard]] std::uint16_t port() const override { return 0; }
    std::string output() override { return ""; }

   private:
    Stage& stage_;
    Model& model_;
  };

  Result<std::unique_ptr<serve::Keeper>> start_keeper(Model& model,
                                                      const serve::Start& start) override {
    core::Request request = rig_.request(start.bytes());
    request.devices = {Rig::device(0)};
    request.label = model.settings().name;
    rig_.acquire(std::move(request), kForever);
    return std::unique_ptr<serve::Keeper>(std::make_unique<Keeper>(*this, model));
  }
  void set_alarm(core::Instant when) override { alarm_ = when; }
  void say(std::string /*line*/) override {}

  void pass_on_recalls() {
    for (const core::GrantId id : std::exchange(rig_.recalled, {})) {
      if (const core::Grant* grant = rig_.ledger.grant(id); grant != nullptr && grant->recall) {
        Report report;
        report.mutable_recall()->set_waiter(grant->recall->waiter.name);
        report.mutable_recall()->set_is_own_user(true);
        report.mutable_recall()->set_deadline_in_ms(static_cast<std::uint64_t>(
            std::chrono::ceil<Duration>(grant->recall->deadline - rig_.now).count()));
        pool.find(grant->request.label)->on_report(report, rig_.now);
      }
    }
  }

  Rig rig_;
  std::multimap<core::Instant, std::function<void()>> tasks_;
  core::Instant alarm_ = core::kNever;
  std::map<const Model*, core::GrantId> grants_;
};

struct Request : serve::PendingRequest {
  void admit() override {
    stage->at(stage->now() + length, [this] {
      is_answered = true;
      stage->pool.find(model)->finish(stage->now());
    });
  }
  void turn_away(const serve::Problem& problem) override { require(false, problem.message); }

  Stage* stage = nullptr;
  core::Instant arrival;
  Duration length{};
  std::string model;
  bool is_answered = false;
};

}  // namespace

Figures replay_requests(std::istream& lines, int room) {
  std::deque<Request> requests;
  std::set<std::string> names;
  std::int64_t arrival = 0;
  std::int64_t length = 0;
  for (std::string name; lines >> arrival >> length >> name;) {
    Request& request = requests.emplace_back();
    request.arrival = core::Instant(Duration(arrival));
    request.length = Duration(length);
    request.model = *names.insert(name).first;
  }
  require(lines.eof() && !requests.empty(), "the requests cannot be read");
  Stage stage(names, static_cast<Bytes>(room));
  double most_loaded = 0;
  for (Request& request : requests) {
    request.stage = &stage;
    stage.at(request.arrival, [&] {
      most_loaded =
          std::max(most_loaded, static_cast<double>(stage.pool.count(Model::State::kReady)));
      stage.pool.find(request.model)->enqueue(request, stage.now());
    });
  }
  stage.play();
  Figures figures = {
      {"answered", static_cast<double>(std::ranges::count(requests, true, &Request::is_answered))},
      {"most_loaded", most_loaded}};
  for (const Model* model : stage.pool.listed()) {
    figures["unloaded"] += static_cast<double>(model->counts().found_unloaded);
  }
  return figures;
}

}  // namespace gpuadmit::bench
