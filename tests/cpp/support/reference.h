// Attention by its definition in fp64, and the accuracy rule.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "support/scenario.h"

namespace trunkline::test {

/// Whether that kernel multiplies in FP8, whose roundings the plain computation then has too.
bool uses_fp8_tensor_cores(const Case& spec, std::string_view kernel);

/// The rule: for each query token, the largest error is at most twice that of a plain computation
/// in the output's precision, plus a floor of one rounding of the token's largest output. It is per
/// token so that the large outputs of a short request cannot hide the errors of a long one.
///
/// Where the case states its result, that replaces the computed one and only the floor is allowed.
class Reference {
 public:
  explicit Reference(const Scenario& scenario, std::string_view kernel = "");

  /// The first way in which `result` breaks the rule; empty if there is none. The rows of
  /// `nan_tokens` must be NaN instead.
  std::string first_fault(const Result& result, Range nan_tokens = {}) const;

 private:
  std::int64_t heads_;
  std::int64_t v_dim_;
  std::vector<double> out_;            ///< [tokens, heads, v_dim]
  std::vector<double> lse_;            ///< [tokens, heads]
  std::vector<double> out_tolerance_;  ///< [tokens]
  /// Beyond the usual. It is one for all tokens, since few keys can be summed without error by
  /// luck.
  double lse_allowance_ = 0;
};

}  // namespace trunkline::test
