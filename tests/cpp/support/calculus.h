// Attention as a function of real numbers, and its derivative by the chain rule.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "support/scenario.h"

namespace trunkline::test {

/// In row-major order.
using Numbers = std::vector<double>;

/// What has a gradient: q, K, V and the sink logits.
using Variables = std::array<Numbers, 4>;
enum Variable : std::uint8_t { kOfQ, kOfK, kOfV, kOfSinks };

struct Outcome {
  Numbers out;
  Numbers lse;
};

struct Derivative {
  Variables gradients;
  /// For each token and head, the variance of what fp32 and underflow do to its gradient. That
  /// follows from the terms of its sums, and so remains where they cancel.
  Variables noise;
};

Numbers numbers_of(const Array& array);
Variables variables_of(const Scenario& scenario);

/// In fp64. The scenario gives the batch and the options.
Outcome attend(const Scenario& scenario, const Variables& at);

/// Replaces the output of each row that has one key and no sink by the exact one.
void unround_lone_rows(const Scenario& scenario, Numbers& out);

/// Of a loss whose gradient in the outcome is `upstream`. As the library does, it trusts the `out`
/// that it is given. It is in fp64; or, if `is_plain`, it sums in fp32 and rounds to the scenario's
/// dtype wherever PyTorch would store a tensor.
Derivative differentiate(const Scenario& scenario, const Numbers& out, const Outcome& upstream,
                         bool is_plain = false);

}  // namespace trunkline::test
