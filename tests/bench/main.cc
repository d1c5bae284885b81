// gpuadmit-bench: takes one measurement for tests/bench/bench.py, and prints it as JSON.
#include <iostream>
#include <nlohmann/json.hpp>

#include "tests/bench/measures.h"

namespace gpuadmit::bench {
namespace {

Figures measure(const std::vector<std::string>& words) {
  const std::string& what = words.at(0);
  const auto number = [&](std::size_t place) { return std::stoi(words.at(place)); };
  if (what == "calls") {
    return time_calls(words.at(1), words.at(2), number(3), number(4));
  }
  if (what == "decisions") {
    return time_decisions(number(1));
  }
  if (what == "choice") {
    return time_choice(number(1));
  }
  if (what == "queue") {
    return time_queue(words.at(1), number(2));
  }
  if (what == "sharing") {
    return time_sharing(words.at(1) == "fair", number(2), number(3));
  }
  if (what == "backlog") {
    return play_backlog(words.at(1) == "fair");
  }
  if (what == "usage") {
    return write_usage(words.at(1), number(2));
  }
  if (what == "jobs") {
    return replay_jobs(std::cin, words.at(1));
  }
  if (what == "requests") {
    return replay_requests(std::cin, number(1));
  }
  if (what == "reservations") {
    return time_reservations(words.at(1), number(2));
  }
  if (what == "samples") {
    sample_for_ever();
    return {};
  }
  require(what == "serve", "there is no measurement " + what);
  serve_floor(words.at(1), words.at(2), typical_answer(words.at(3)));
  return {};
}

}  // namespace
}  // namespace gpuadmit::bench

int main(int argc, char** argv) {
  try {
    std::cout << nlohmann::json(gpuadmit::bench::measure({argv + 1, argv + argc})) << '\n';
    return 0;
  } catch (const std::exception& error) {
    std::cerr << "gpuadmit-bench: " << error.what() << "; run it through scripts/bench\n";
    return 1;
  }
}
