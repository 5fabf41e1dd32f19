// Merges states: those that a run stored, and those that a caller gives.
#pragma once

#include "cpu/kernel/item.h"

namespace trunkline::cpu::TL_ISA {

template <class States>
TL_INLINE void merge(const States& states, const Result& result, int64_t token, int64_t head,
                     int dim) {
  // Much of what follows in memory was written by another core, and is slow to come.
  constexpr uintptr_t kPrefetchDistance = 4096;
  for (int first = 0; first < dim; first += kMaxVDim) {
    const int dims = lesser(dim - first, kMaxVDim);
    alignas(Floats) float vector[kMaxVDim];
    for (int i = 0; i < dims; i += kLanes) store(vector + i, Floats{});
    Softmax total = states.start();
    for (int64_t i = 0; i < states.count(); ++i) {
      if (states.softmax(i).empty()) continue;
      const Blend blend = total.add(states.softmax(i), states.unit());
      const auto* part = states.vector(i) + first;
      uintptr_t ahead = reinterpret_cast<uintptr_t>(part) + kPrefetchDistance;
      transform(part, vector, dims, [&](Floats x, Floats sum) TL_LAMBDA {
        prefetch<CacheLevel::l1>(std::exchange(ahead, ahead + kLanes * sizeof *part));
        return blend(sum, x);
      });
    }
    write_result(
        result, token, head, states.finish(total), [&](auto* out, auto normalize) TL_LAMBDA {
          transform(vector, out + first, dims, [=](Floats x, Floats) { return normalize(x); });
        });
  }
}

inline void merge_stored(const Job& job, Range vectors) {
  const Shape& shape = job.problem.shape;
  for (int32_t index = vectors.begin / shape.q_heads; index * shape.q_heads < vectors.end;
       ++index) {
    const Row row = job.row_for_merge(index);
    if (!row.is_left_to_merge()) continue;
    const int32_t first = index * shape.q_heads;
    const Range heads =
        Range{vectors.begin - first, vectors.end - first}.intersect({0, shape.q_heads});
    for (int head = heads.begin; head < heads.end; ++head) {
      merge(StoredStates{job, row, head}, job.problem.result, row.token, head, shape.v_dim);
    }
  }
}

inline void merge_given(const MergeProblem& problem, int64_t token) {
  with_element(problem.outs_dtype, [&]<class T>(T) {
    for (int64_t head = 0; head < problem.heads; ++head) {
      merge(GivenStates<T>{problem, token, head}, problem.result, token, head, problem.dim);
    }
  });
}

}  // namespace trunkline::cpu::TL_ISA
