// The entry points of one instruction set. The build defines TL_ISA and the matching flags.
#include "cpu/kernels.h"

#include "cpu/kernel/append.h"
#include "cpu/kernel/limits.h"
#include "cpu/kernel/merge.h"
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
          .least_rows = 1,
          .max_heads = shape.repeats == 1 ? kNarrowHeads : 1,
          .tile_tokens = kNarrowTokens,
          .flops_per_ns = (kRegisters == 32 ? 0.5 : 0.65) * peak_flops_per_ns(shape)};
}

plan::Loop wide_loop(const Shape& shape) {
  return {.max_rows = kWideRows,
          .row_multiple = kLanes,
          .least_rows = 1,
          .max_heads = 1,
          .tile_tokens = kTileTokens / 2,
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

void attend(const Job& job, Range items, void* scratch) {
  const Shape& shape = job.problem.shape;
  const WorkItem* end = job.work.items + items.end;
  with_arithmetic(shape.q_dtype, shape.kv_dtype, [&]<class Math>(Math) {
    for (const WorkItem* item = job.work.items + items.begin; item < end; ++item) {
      if (!item->narrow) {
        run<WideLoop<Math>>(job, item, end, scratch);
        continue;
      }
      with_key_arithmetic<Math>(shape.q_dtype, [&]<class Keys>(Keys) {
        if (item->rows.size() > 2) {
          run<NarrowLoop<Math, 4, Keys>>(job, item, end, scratch);
        } else if (item->rows.size() == 2) {
          run<NarrowLoop<Math, 2, Keys>>(job, item, end, scratch);
        } else {
          run<NarrowLoop<Math, 1, Keys>>(job, item, end, scratch);
        }
      });
    }
  });
}

}  // namespace

extern const BackwardKernels kBackwardKernels;

extern const Kernels kKernels{narrow_loop,  wide_loop,   scratch_bytes, attend,
                              merge_stored, merge_given, append_head,   &kBackwardKernels,
                              read_memory,  multiply};

}  // namespace trunkline::cpu::TL_ISA
