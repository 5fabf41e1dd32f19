// Writes new tokens into a cache.
#pragma once

#include "core/problem.h"
#include "cpu/kernel/convert.h"

namespace trunkline::cpu::TL_ISA {

template <class From, class To>
void append_rows(const AppendProblem& problem, int64_t head) {
  for (int64_t token = 0; token < problem.tokens; ++token) {
    const int64_t slot = problem.slots.at(token);
    if (slot < 0) continue;
    for (const AppendProblem::Side* side : {&problem.k, &problem.v}) {
      const auto* from = side->from.at<const From>(token, head);
      auto* to = side->to.at<To>(slot / problem.page_size, slot % problem.page_size, head);
      if constexpr (std::is_same_v<From, To>) {
        std::memmove(to, from, side->dim * sizeof(To));
      } else {
        transform(from, to, side->dim, [](Floats x, Floats) { return x; });
      }
    }
  }
}

inline void append_head(const AppendProblem& problem, int64_t head) {
  with_element(problem.from_dtype, [&]<class From>(From) {
    with_element(problem.to_dtype, [&]<class To>(To) { append_rows<From, To>(problem, head); });
  });
}

}  // namespace trunkline::cpu::TL_ISA
