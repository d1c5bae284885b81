#include "client/serve/policy/pool.h"

#include <algorithm>

namespace gpuadmit::serve {

using State = Model::State;

void Pool::configure(Settings settings, Instant now) {
  settings_ = std::move(settings);
  names_.clear();
  listed_.clear();
  for (const ModelSettings& one : settings_.models) {
    Model& model = models_.try_emplace(one.name, *this).first->second;
    listed_.push_back(&model);
    names_[one.name] = &model;
    for (const std::string& alias : one.aliases) {
      names_[alias] = &model;
    }
    model.configure(one, now);
  }
  for (auto& [name, model] : models_) {
    if (model.is_listed() && find(name) != &model) {
      model.remove(now);
    }
  }
  // Otherwise the pool would grow with every name that the file has ever had.
  std::erase_if(models_, [](const auto& entry) {
    const Model& model = entry.second;
    return !model.is_listed() && model.state() == State::kStopped && model.in_flight() == 0;
  });
}

void Pool::update(Instant now) {
  alarm_ = kNever;
  for (auto& [name, model] : models_) {
    model.update(now);
  }
}

void Pool::close(Instant now) {
  is_closing_ = true;
  update(now);
}

// The one that is filling the memory just now, and otherwise the one that is least missed.
void Pool::relieve_host(Instant now) {
  Model* chosen = nullptr;
  const auto rank = [now](const Model& model) {
    return std::pair(model.state() != State::kFallingAsleep, model.worth(now));
  };
  for (auto& [name, model] : models_) {
    const bool sleeps = model.state() == State::kFallingAsleep || model.state() == State::kAsleep;
    if (sleeps && (chosen == nullptr || rank(model) < rank(*chosen))) {
      chosen = &model;
    }
  }
  // What is stopping already may be enough.
  if (chosen != nullptr &&
      (chosen->state() == State::kFallingAsleep || count(State::kStopping) == 0)) {
    chosen->stop("the host has too little memory for it to sleep in (host_floor)", now);
  }
}

Model* Pool::find(std::string_view name) const {
  const auto found = names_.find(name);
  return found == names_.end() ? nullptr : found->second;
}

std::size_t Pool::count(State state) const {
  return static_cast<std::size_t>(
      std::ranges::count(models_, state, [](const auto& one) { return one.second.state(); }));
}

bool Pool::has_closed() const { return is_closing_ && count(State::kStopped) == models_.size(); }

Instant Pool::waiting_since(std::string_view name) const {
  const auto found = models_.find(name);
  return found == models_.end() ? kNever : found->second.waiting_since();
}

void Pool::state_changed(Instant now) {
  Instant first = kNever;
  for (const auto& [name, model] : models_) {
    first = std::min(first, model.waiting_since());
  }
  if (std::exchange(first_waiting_since_, first) != first) {
    first_in_line_since_ = now;
  }
  update_at(now);
}

bool Pool::is_due(Instant when, Instant now) {
  if (now < when) {
    update_at(when);
  }
  return now >= when;
}

void Pool::update_at(Instant when) {
  if (when < alarm_) {
    alarm_ = when;
    host_.set_alarm(when);
  }
}

}  // namespace gpuadmit::serve
