// Arrays at fixed addresses and a stream, as a serving engine keeps them for its graphs.
#pragma once

#include <memory>

#include "support/backend.h"
#include "support/scenario.h"

namespace trunkline::test {

class Engine {
  // These come first, since the public members point into them.
  Device device_;
  Scenario held_;
  Result result_ = held_.blank_result();

 public:
  /// Holds the arrays of `first`. Every later step must have the same shapes and layout.
  Engine(const Backend& backend, const Case& first);

  /// Waits for the stream, puts the step's values in place, and fills the outputs with NaN.
  void load(const Scenario& step);

  /// Waits for the stream.
  Result result() const;

  const Scenario& held() const { return held_; }

  // Calls on these arrays and this stream.
  Plan plan() const { return {inputs, batch, held_.spec.plan, stream}; }
  void update(Plan& plan) const { plan.update(batch, stream); }
  void run(Plan& plan) const { plan.run(inputs, outputs, options, stream); }
  void step(Plan& plan) const {
    update(plan);
    run(plan);
  }
  void attend() const { paged_attention(inputs, batch, outputs, held_.spec.plan, options, stream); }

  const Inputs inputs = held_.inputs(device_);
  const Batch batch = held_.batch(device_);
  const RunOptions options = held_.options(device_);
  const Outputs outputs = result_.on(device_);
  const std::unique_ptr<Queue> queue;
  void* const stream = queue->stream();
};

}  // namespace trunkline::test
