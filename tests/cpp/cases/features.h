// A group of cases for each optional feature. `random_mix` combines them.
#pragma once

#include "cases/cases.h"

namespace trunkline::test {

Groups addressing_features();
Groups mask_features();
Groups scoring_features();
Groups fp8_features();
Groups appending_features();

// For writing them.

constexpr Dims kLatent{320, 256, Cache::latent};
constexpr Dims kLatentApart{320, 256, Cache::rope_apart};

/// Its trunk is for the wide loop, and the rest for both.
inline Requests on_a_trunk() {
  return with_queries({1, 19, 3, 1}, behind(272, lengths({3, 40, 9, 30})) + lengths({70}));
}

/// Gives the case a batch with items for each main loop.
inline Case in_every_loop(Case spec, Dims dims = {32}) {
  spec.dims = dims;
  spec.requests = dims.is_latent() ? with_queries({1, 6, 17}, lengths({70, 18, 37})) : on_a_trunk();
  spec.heads = dims.is_latent() ? Heads{4, 1} : Heads{12, 3};
  return spec;
}

/// Adds the case in every loop, in one that is cut, and on a latent.
inline void add_everywhere(Cases& cases, const Case& like) {
  const auto add = [&](const char* suffix, Dims dims) -> Case& {
    cases.push_back(in_every_loop(like, dims));
    cases.back().name += suffix;
    return cases.back();
  };
  add("in_every_loop", {32});
  add("in_splits", {16}).plan.num_splits = 3;
  add("on_a_latent", kLatent).precision = like.fp8 ? kBf16OverFp8 : kBf16;
}

inline Scoring all_scales(double low, Spread spread) {
  return {.q_scale = {scattered(low, 1.5), spread},
          .k_scale = {scattered(1.25, low), spread},
          .v_scale = {scattered(3, low), spread}};
}

}  // namespace trunkline::test
