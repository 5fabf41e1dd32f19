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
    const auto write = [&](auto sums_of_tile, float factor, int dim, const TokenArray& to) {
      const RowArray array(to, shape.q_dtype, dim);
      for (int32_t key = 0; key < task.sequence.keys.size(); ++key) {
        const int32_t token = task.sequence.keys.begin + key;
        array.fetch<true>(token + task.lead.keys, task.kv_head + task.lead.kv_heads);
        write_gradient<Math>((sums.*sums_of_tile)(key / kTileTokens) + 2 * (key % kTileTokens),
                             KeySums::kBandStride, factor, dim,
                             array.at<typename Math::Element>(token, task.kv_head));
      }
    };
    write(&KeySums::d_k, problem.scale(), shape.qk_dim, problem.d_k);
    write(&KeySums::d_v, problem.scoring.dropper.gain, shape.v_dim, problem.d_v);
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

// NOLINTNEXTLINE(readability-redundant-declaration): this is the definition
extern const BackwardKernels kBackwardKernels{scratch_bytes, sums_bytes, clear_sums,
                                              run,           write_sums, sum_sinks};

}  // namespace trunkline::cpu::TL_ISA
