// One seed's story: a random host, a storm of random events on it, and the calm after it.
#pragma once

#include <random>

#include "tests/core/simulation/rig.h"

namespace gpuadmit::simulation {

class Episode {
 public:
  Episode(std::uint64_t seed, Tally& tally);

  // Throws at the first thing that is wrong.
  void run();
  // The random events so far. The calm's are not counted.
  [[nodiscard]] std::uint64_t steps() const { return steps_; }
  [[nodiscard]] std::string_view doing() const { return doing_; }

 private:
  struct Event {
    std::string_view name;
    std::uint64_t weight = 0;
    void (Episode::*happen)() = nullptr;
  };

  // The standard distributions differ between libraries, and a seed must mean the same everywhere.
  std::uint64_t below(std::uint64_t bound) { return random_() % bound; }
  std::uint32_t few(std::uint32_t bound) { return static_cast<std::uint32_t>(below(bound)); }
  bool one_in(std::uint64_t chances) { return below(chances) == 0; }
  audit::Time some_time(audit::Time most) {
    return 1 + static_cast<audit::Time>(below(static_cast<std::uint64_t>(most)));
  }
  std::size_t some_gpu() { return below(records_.size()); }
  Bytes some_size();
  Id some_process();
  Id some_grant();

  audit::Ask make_ask();

  // host.cc
  std::vector<core::Record> make_gpus();
  audit::Bounds make_bounds();

  void ask();
  void ask_again();
  void give_up();
  void release();
  void resize();
  void tend();
  void spawn();
  void kill();
  void work();
  void intrude();
  void tidy();
  void probe();
  void pass_time();
  void stall();
  void batch();
  void break_something();
  void mend_disk();
  void restart();

  void free_all_but_granted();

  // yielding.cc: what holders do about recalls.
  void make_recallable(audit::Ask& ask);
  void obey(const core::Grant& grant, bool requeues);
  void fall_idle();
  void answer_a_recall();
  void ignore_a_recall();
  void come_back();
  void ask_to_stop();
  void requeue_for_ever();

  // fairness.cc
  void switch_fair_share();
  void pass_days();
  void crowd_out();

  // calm.cc: what follows the storm.
  void sample_all();
  void end_oldest();
  void ask_for_a_job(Bytes bytes);
  void calm_down();
  void keep_servers();
  void run_jobs();
  void empty_out();

  std::mt19937_64 random_;
  Tally& tally_;
  audit::Machine machine_;
  std::vector<core::Record> records_ = make_gpus();
  audit::Bounds bounds_ = make_bounds();
  Rig rig_{records_, bounds_, machine_, tally_};
  // The others are judged more strictly, as no plan is ever in a request's way.
  bool has_recalls_ = one_in(2);
  bool has_fair_share_ = one_in(3);
  bool has_time_limits_ = has_recalls_ && one_in(2);
  std::vector<audit::Ask> asked_;  // those with a request id
  std::uint64_t steps_ = 0;
  std::string_view doing_;
};

}  // namespace gpuadmit::simulation
