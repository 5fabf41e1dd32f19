#include "support/engine.h"

namespace trunkline::test {

Engine::Engine(const Backend& backend, const Case& first)
    : device_(backend.device), held_(first), queue(backend.new_queue()) {}

void Engine::load(const Scenario& step) {
  queue->wait();
  held_.assign(step);
  result_.assign(held_.blank_result());
  held_.inputs(device_);
  held_.batch(device_);
  held_.options(device_);
  result_.on(device_);
}

Result Engine::result() const {
  queue->wait();
  result_.fetch();
  Result copy = held_.blank_result();
  copy.assign(result_);
  copy.side_effect = held_.first_side_effect();
  return copy;
}

}  // namespace trunkline::test
