// The inputs on which every back end must match the reference.
#pragma once

#include <utility>
#include <vector>

#include "support/case.h"
#include "support/dice.h"

namespace trunkline::test {

using Cases = std::vector<Case>;
using Groups = std::vector<std::pair<const char*, Cases>>;

/// A name is "<group>_<what it tests>", so that a filter can pick a group.
Cases named_cases();

/// Those are these, and the groups of features.h.
Groups basic_cases();
Cases latent_cases();

/// Puts each group's name before those of its cases.
Cases named_by_group(Groups&& groups);

/// For the backward pass. The keys are packed, unless a case makes them dense.
Cases backward_cases();

/// A forest of random depth, order, heads, dims, precision, layout, mask and options.
Case random_case(unsigned seed);

/// A smaller one with any mix of the optional features, which its name lists.
Case random_mix(unsigned seed);

/// Likewise, with those that the backward pass takes.
Case random_training(unsigned seed);

/// As those two, but small enough to run by the thousand, and with tables that are no forest.
Case small_mix(Dice& dice);
Case small_training(Dice& dice);

/// The cases of the first seeds: `count` of them, or as many as TRUNKLINE_TEST_SEEDS says.
Cases random_cases(Case (*draw)(unsigned seed), int count = 100);

/// `like` with a random batch that fits its `padded_to`: any lengths, sharing and padding, and any
/// query counts if it has query offsets.
Case random_step(Case like, unsigned seed);

// For writing cases.

inline Formula per_token(const std::vector<double>& values) {
  return [=](int token, int /*head*/) { return values.at(token); };
}

inline double position(int token, int /*head*/) { return token; }

/// With q = 0 and V = position, the output is the mean visible position.
inline Case ramp(Case spec) {
  spec.precision = kFp16;
  spec.data = {.q = always(0), .v = position};
  return spec;
}

inline Request table(std::vector<int> pages, int length, int queries = 1) {
  return {.length = length, .queries = queries, .pages = std::move(pages)};
}

/// From `low` to `high`, and unlike for any two neighbours.
inline Formula scattered(double low, double high) {
  return
      [=](int token, int head) { return low + (high - low) * ((token * 7 + head * 3) % 11) / 10; };
}

/// Query i's parent is (i - 1) / 2. Any byte but 0 is true.
inline double binary_tree(int query, int key) {
  while (query > key) query = (query - 1) / 2;
  return query == key ? 1 + key % 3 * 127 : 0;
}

}  // namespace trunkline::test
