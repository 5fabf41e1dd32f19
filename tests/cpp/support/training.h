// The arrays of a backward pass, and the accuracy rule for its gradients.
#pragma once

#include <array>
#include <string>

#include "support/calculus.h"
#include "trunkline/backward.h"

namespace trunkline::test {

/// What the loss depends on.
enum class Loss : std::uint8_t { both, output, lse };

/// The gradients in the order of `Variable`, as [tokens, heads, dim] and [q_heads]. The last is
/// empty without sink logits.
struct Derived {
  std::array<Array, 4> arrays;

  Gradients on(Device device) const;
  const Derived& fetch() const;
  bool same_bits(const Derived& other) const;
};

/// A scenario of dense or packed keys after its forward pass. The gradients that reach its outputs
/// are standard normal, but NaN for rows that are empty or padding.
struct Training {
  /// With the reference's outputs, rounded.
  explicit Training(const Case& spec, Loss of = Loss::both);
  Training(Scenario inputs, Result outputs, Loss of = Loss::both);

  Upstream upstream(Device device) const;

  /// Filled with NaN. In an interleaved layout they are slices of one array, as far as they have
  /// the same tokens; in a fused one, dK and dV are the halves of each row.
  Derived blank() const;

  Derived run(Device device, const BackwardOptions& options = {}) const;

  /// Whether the gaps between the rows of those that came from `blank` are as they were.
  bool spared_gaps(const Derived& derived) const;

  Scenario scenario;
  Result forward;
  Loss loss;
  Result d_forward = scenario.blank_result();

 private:
  void draw_upstream() const;
};

/// A backward pass whose arguments are in place on a device, for a test to spoil or to repeat.
struct BackwardCall {
  BackwardCall(Training of, Device on) : training(std::move(of)), device(on) {}

  void operator()() const {
    attention_backward(inputs, batch, upstream, gradients, plan, run, options, stream);
  }

  Training training;
  Device device;
  Derived derived = training.blank();
  Inputs inputs = training.scenario.inputs(device);
  Batch batch = training.scenario.batch(device);
  Upstream upstream = training.upstream(device);
  Gradients gradients = derived.on(device);
  PlanOptions plan = training.scenario.spec.plan;
  RunOptions run = training.scenario.options(device);
  BackwardOptions options{};
  Stream stream = nullptr;
};

/// The rule: for each token of each gradient, the largest error is at most twice that of a plain
/// computation, plus a floor. That is two roundings of its largest element, one for the factor P or
/// dS and one for the result, and the noise of fp32. A token that takes no part must get zeros.
class GradientReference {
 public:
  /// The CPU does without the given output where a query has a lone key.
  GradientReference(const Training& training, Device device);

  /// The first way in which `derived` breaks the rule; empty if there is none.
  std::string first_fault(const Derived& derived) const;

 private:
  Training training_;
  Variables exact_;
  Variables tolerances_;  ///< by token
};

}  // namespace trunkline::test
