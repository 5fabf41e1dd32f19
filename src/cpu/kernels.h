// What each instruction set provides. kernel/ is compiled once per set, into its own namespace.
#pragma once

#include <cstddef>

#include "core/append.h"
#include "cpu/backward_kernels.h"
#include "plan/cost_model.h"

namespace trunkline::cpu {

/// Hands a thread its runs of items, and at last an empty one. An early claim, by a thread that is
/// still busy, may come out empty before that.
struct ItemSource {
  Range (*claim)(void* context, bool is_early);
  void* context;
};

struct Kernels {
  plan::Loop (*narrow_loop)(const Shape&);
  plan::Loop (*wide_loop)(const Shape&);

  /// What `attend` needs, aligned to 64 bytes, for any item of the shape.
  size_t (*scratch_bytes)(const Shape&);
  void (*attend)(const Job&, ItemSource, void* scratch);
  /// Writes outputs from their states. Vector v is query head v % q_heads of row v / q_heads.
  void (*merge_stored)(const Job&, Range vectors);

  void (*merge_given)(const MergeProblem&, int64_t token);
  void (*append_head)(const AppendProblem&, int64_t head);

  const BackwardKernels* backward;

  /// For measuring the machine. Each returns something that depends on all its work.
  float (*read_memory)(const void* memory, size_t bytes, int streams);
  float (*multiply)(DType dtype, int64_t* flops);
};

}  // namespace trunkline::cpu
