// Random uses of the library on the CPU, right and wrong. libFuzzer steers them in `make fuzz`, and
// fuzz_test.cpp gives them seeds.
#pragma once

#include <functional>
#include <stdexcept>
#include <string>

#include "support/dice.h"

namespace trunkline::test {

/// The library broke a promise.
struct Finding : std::runtime_error {
  using std::runtime_error::runtime_error;
};

inline void expect(bool holds, const std::string& otherwise) {
  if (!holds) throw Finding(otherwise);
}

/// Whether `call` throws std::invalid_argument. Its message must name an argument.
bool is_refused(const std::function<void()>& call);

// Each returns whether the library refused the last call, or throws a `Finding`.

/// A valid call must match the reference. After a few random changes to its arguments, it must
/// match the reference for what they now say, or be refused with nothing written.
bool try_attention(Dice& dice);

/// Likewise, except that a changed call which is accepted need only have a valid batch.
bool try_backward(Dice& dice);

/// After each of many calls, a `PagedCache` must hold what plain lists hold.
bool try_cache(Dice& dice);

}  // namespace trunkline::test
