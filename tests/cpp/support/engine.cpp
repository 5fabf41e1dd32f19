#include "support/engine.h"

namespace trunkline::test {

Engine::Engine(const Backend& backend, const Case& first)
    : device_(backend.device), held_(first), queue(backend.new_queue()) {}

void Engine::load(const Scenario& step) {
  queue->wait();
  for (const auto array : {&Scenario::q, &Scenario::k_cache, &Scenario::v_cache,
                           &Scenario::block_table, &Scenario::seq_lens, &Scenario::cu_seqlens_q,
                           &Scenario::page_indptr, &Scenario::q_rope, &Scenario::k_rope_cache}) {
    (held_.*array).assign(step.*array);
  }
  held_.spec = step.spec;
  result_.assign(held_.blank_result());
  held_.inputs(device_);
  held_.batch(device_);
  result_.on(device_);
}

Result Engine::result() const {
  queue->wait();
  result_.fetch();
  Result copy = held_.blank_result();
  copy.assign(result_);
  return copy;
}

}  // namespace trunkline::test
