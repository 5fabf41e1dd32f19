// The entry points of one instruction set. The build defines TL_ISA and the matching flags.
#include "cpu/kernels.h"

#include "cpu/kernel/limits.h"
#include "cpu/kernel/narrow.h"
#include "cpu/kernel/wide.h"

namespace trunkline::cpu::TL_ISA {
namespace {

/// Two multiply-add units at 3.5 GHz. Only its ratio to the memory's speed matters.
double peak_flops_per_ns(const Shape& shape) {
  return with_arithmetic(shape.q_dtype, shape.kv_dtype,
                         []<class Math>(Math) { return 14.0 * kLanes * Math::kPack; });
}

plan::Loop narrow_loop(const Shape& shape) {
  return {.max_rows = kNarrowRows,
          .row_multiple = shape.group() > 2 ? 4 : shape.group(),
          .max_heads = kNarrowHeads,
          .tile_tokens = kNarrowTokens,
          .flops_per_ns = (kRegisters == 32 ? 0.5 : 0.65) * peak_flops_per_ns(shape)};
}

plan::Loop wide_loop(const Shape& shape) {
  return {.max_rows = kWideRows,
          .row_multiple = kLanes,
          .max_heads = 1,
          .tile_tokens = kWideTokens / 2,
          .flops_per_ns = 0.8 * peak_flops_per_ns(shape)};
}

size_t scratch_bytes(const Shape& shape) {
  return with_arithmetic(shape.q_dtype, shape.kv_dtype, [&]<class Math>(Math) {
    Scratch narrow;
    Scratch wide;
    Problem problem;
    problem.shape = shape;
    NarrowLoop<Math, 4>{problem, narrow};
    WideLoop<Math>{problem, wide};
    return greater(narrow.used(), wide.used());
  });
}

template <class Loop>
TL_NOINLINE void run(const Job& job, const WorkItem* item, const WorkItem* end, void* memory) {
  Scratch scratch(memory);
  Loop(job.problem, scratch).run(job, item, end);
}

void attend(const Job& job, int32_t share, void* scratch) {
  const Shape& shape = job.problem.shape;
  const WorkItem* end = job.work.items + job.work.share_begin[share + 1];
  with_arithmetic(shape.q_dtype, shape.kv_dtype, [&]<class Math>(Math) {
    for (const WorkItem* item = job.work.items + job.work.share_begin[share]; item < end; ++item) {
      if (!item->narrow) {
        run<WideLoop<Math>>(job, item, end, scratch);
      } else if (item->rows.size() > 2) {
        run<NarrowLoop<Math, 4>>(job, item, end, scratch);
      } else if (item->rows.size() == 2) {
        run<NarrowLoop<Math, 2>>(job, item, end, scratch);
      } else {
        run<NarrowLoop<Math, 1>>(job, item, end, scratch);
      }
    }
  });
}

template <class States>
void merge(const States& states, const Result& result, int64_t token, int64_t head, int dim) {
  for (int first = 0; first < dim; first += kMaxDim) {
    const int dims = lesser(dim - first, kMaxDim);
    alignas(Floats) float vector[kMaxDim];
    std::memset(vector, 0, dims * sizeof(float));
    Merge<> rule(states);
    for (int64_t i = 0; i < states.count(); ++i) {
      if (states.softmax(i).empty()) continue;
      const float weight = rule.add(states.softmax(i));
      transform(states.vector(i) + first, vector, dims,
                [&](Floats x, Floats sum) { return sum + x * weight; });
    }
    write_result(result, token, head, first, vector, dims, rule.normalizer(), rule.lse());
  }
}

void merge_row(const Job& job, const Row& row, Range q_heads) {
  const Shape& shape = job.problem.shape;
  for (int head = q_heads.begin; head < q_heads.end; ++head) {
    merge(StoredStates{job, row, head}, job.problem.result, row.token, head, shape.v_dim);
  }
}

void merge_token(const MergeProblem& problem, int64_t token) {
  with_element(problem.outs_dtype, [&]<class T>(T) {
    for (int64_t head = 0; head < problem.heads; ++head) {
      merge(GivenStates<T>{problem, token, head}, problem.result, token, head, problem.dim);
    }
  });
}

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

void append_head(const AppendProblem& problem, int64_t head) {
  with_element(problem.from_dtype, [&]<class From>(From) {
    with_element(problem.to_dtype, [&]<class To>(To) { append_rows<From, To>(problem, head); });
  });
}

}  // namespace

extern const Kernels kKernels{narrow_loop, wide_loop,   scratch_bytes, attend,  merge_row,
                              merge_token, append_head, read_memory,   multiply};

}  // namespace trunkline::cpu::TL_ISA
