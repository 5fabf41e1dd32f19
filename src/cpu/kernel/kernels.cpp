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
  // Short rows have few products for each horizontal sum, so the wide loop wins as soon as it can
  // fill two vectors.
  const bool yields = kLanes == 8 && shape.qk_dim <= 64;
  return {.max_rows = yields ? 12 : kNarrowRows,
          .row_multiple = lesser(shape.group(), 2),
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
    NarrowLoop<Math>{problem, narrow};
    WideLoop<Math>{problem, wide};
    return greater(narrow.used(), wide.used());
  });
}

template <class Loop>
TL_NOINLINE void run(const Job& job, Itinerary& itinerary, void* memory) {
  Scratch scratch(memory);
  Loop(job.problem, scratch).run(job, itinerary);
}

void attend(const Job& job, ItemSource source, void* scratch) {
  const Shape& shape = job.problem.shape;
  with_arithmetic(shape.q_dtype, shape.kv_dtype, [&]<class Math>(Math) {
    for (Itinerary itinerary(job.work.items, source); !itinerary.is_over(); itinerary.advance()) {
      if (itinerary.item()->narrow) {
        with_key_arithmetic<Math>(shape.q_dtype, [&]<class Keys>(Keys) {
          run<NarrowLoop<Math, Keys>>(job, itinerary, scratch);
        });
      } else {
        run<WideLoop<Math>>(job, itinerary, scratch);
      }
    }
  });
}

}  // namespace

extern const BackwardKernels kBackwardKernels;

extern const Kernels kKernels{narrow_loop,  wide_loop,   scratch_bytes, attend,
                              merge_stored, merge_given, append_head,   &kBackwardKernels,
                              read_memory,  multiply};

}  // namespace trunkline::cpu::TL_ISA
