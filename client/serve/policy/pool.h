// The models of one file. Like each model, it has no I/O and no clock: time is an argument.
#pragma once

#include <map>

#include "client/serve/policy/model.h"

namespace gpuadmit::serve {

class Pool {
 public:
  class Host {
   public:
    virtual ~Host() = default;
    virtual Result<std::unique_ptr<Keeper>> start_keeper(Model& model, const Start& start) = 0;
    // Asks for a call of update() at that time, in place of any that was asked for before.
    virtual void set_alarm(Instant when) = 0;
    virtual void say(std::string line) = 0;
  };

  explicit Pool(Host& host) : host_(host) {}

  void configure(Settings settings, Instant now);
  void update(Instant now);
  // Each engine stops once its model's requests have been answered.
  void close(Instant now);
  // Stops one sleeper, since the host is short of memory.
  void relieve_host(Instant now);

  [[nodiscard]] const Settings& settings() const { return settings_; }
  // By name or alias, or null. A model that leaves the file lives on while it has an engine or a
  // request in flight.
  [[nodiscard]] Model* find(std::string_view name) const;
  // In the order of the file.
  [[nodiscard]] const std::vector<Model*>& listed() const { return listed_; }
  [[nodiscard]] std::size_t count(Model::State state) const;
  [[nodiscard]] bool is_closing() const { return is_closing_; }
  [[nodiscard]] bool has_closed() const;

  // The rest is for the models.
  [[nodiscard]] Instant waiting_since(std::string_view name) const;
  // Of the model that has waited longest for memory, or kNever.
  [[nodiscard]] Instant first_waiting_since() const { return first_waiting_since_; }
  // Since when that model has been the one.
  [[nodiscard]] Instant first_in_line_since() const { return first_in_line_since_; }
  void state_changed(Instant now);
  void update_at(Instant when);
  // Whether `when` has come. If not, update() will be called then.
  bool is_due(Instant when, Instant now);
  Result<std::unique_ptr<Keeper>> start_keeper(Model& model, const Start& start) {
    return host_.start_keeper(model, start);
  }
  void say(std::string line) { host_.say(std::move(line)); }

 private:
  Host& host_;
  Settings settings_;
  std::map<std::string, Model, std::less<>> models_;
  std::map<std::string, Model*, std::less<>> names_;
  std::vector<Model*> listed_;
  bool is_closing_ = false;
  Instant alarm_ = kNever;
  Instant first_waiting_since_ = kNever;
  Instant first_in_line_since_;
};

}  // namespace gpuadmit::serve
