// The backward pass's entry points for one instruction set.
#include "cpu/kernel/backward.h"

namespace trunkline::cpu::TL_ISA {
namespace {

template <class Visit>
auto with_math(const Shape& shape, Visit visit) {
  return with_arithmetic(shape.q_dtype, shape.q_dtype, [&]<class Math>(Math) {
    // FP8 has been refused, so it needs no code of its own.
    return visit(
        std::conditional_t<std::is_same_v<typename Math::Element, Fp8>, Widened<float>, Math>{});
  });
}

size_t scratch_bytes(const Shape& shape) {
  return with_math(shape, [&]<class Math>(Math) {
    Scratch scratch;
    BackwardProblem problem;
    problem.shape = shape;
    BackwardLoop<Math>{problem, scratch};
    return scratch.used();
  });
}

size_t sums_bytes(const Shape& shape, int32_t keys) { return KeySums(shape, nullptr).bytes(keys); }

void clear_sums(const Shape& shape, int32_t keys, void* sums) { KeySums(shape, sums).clear(keys); }

void run(const BackwardProblem& problem, const BackwardTask& task, void* memory) {
  with_math(problem.shape, [&]<class Math>(Math) {
    Scratch scratch(memory);
    BackwardLoop<Math>(problem, scratch).run(task);
  });
}

void write_sums(const BackwardProblem& problem, const BackwardTask& task) {
  const Shape& shape = problem.shape;
  const KeySums sums(shape, task.sums);
  with_math(shape, [&]<class Math>(Math) {
    for (int32_t key = 0; key < task.sequence.keys.size(); ++key) {
      const auto write = [&](const Floats* tile, float factor, int dim, const TokenArray& to) {
        using T = typename Math::Element;
        const int32_t token = task.sequence.keys.begin + key;
        fetch_row<true>(to, token + kRowsAhead, task.kv_head, dim, sizeof(T));
        write_gradient<Math>(tile + 2 * (key % kTileTokens), KeySums::kBandStride, factor, dim,
                             to.at<T>(token, task.kv_head));
      };
      write(sums.d_k(key / kTileTokens), problem.scale(), shape.qk_dim, problem.d_k);
      write(sums.d_v(key / kTileTokens), problem.scoring.dropper.gain, shape.v_dim, problem.d_v);
    }
  });
}

void sum_sinks(const BackwardProblem& problem, const RowTerms* terms) {
  const int64_t heads = problem.shape.q_heads;
  const DType dtype = problem.ending.sink_dtype;
  for (int32_t head = 0; head < heads; ++head) {
    const float logit = problem.ending.sink_logit(head);
    double sum = 0;
    for (int64_t token = 0; token < problem.q_tokens.count; ++token) {
      sum += terms[token * heads + head].for_sink(logit);
    }
    const auto total = static_cast<float>(sum);
    with_element(dtype, [&]<class T>(T) {
      from_floats(&total, problem.d_sink_logits.at<T>(head, 0), dtype, 1);
    });
  }
}

}  // namespace

extern const BackwardKernels kBackwardKernels{scratch_bytes, sums_bytes, clear_sums,
                                              run,           write_sums, sum_sinks};

}  // namespace trunkline::cpu::TL_ISA
