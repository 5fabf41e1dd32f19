// What each instruction set provides for the backward pass. backward_tasks.h explains the tasks.
#pragma once

#include <cstddef>

#include "core/backward.h"

namespace trunkline::cpu {

constexpr int kBackwardRows = 256;
constexpr int kBackwardRowMultiple = 16;

/// Brackets a task's additions to a tile of dK and dV. These are calls, since code from the
/// standard library must not be compiled for one instruction set and then linked into another's.
struct TileOrder {
  void (*wait)(void* context, int32_t tile);
  void (*finish)(void* context, int32_t tile);
  void* context;
};

/// How far from each row that a task reads or writes lies the row that it fetches meanwhile.
struct Lead {
  int32_t queries;
  int32_t keys;
  int32_t kv_heads;
};

struct BackwardTask {
  int32_t request;
  Sequence sequence;
  int32_t kv_head;
  Range rows;       ///< packed: r is query head r % group of the sequence's query r / group
  void* sums;       ///< of the sequence's dK and dV under this head
  RowTerms* terms;  ///< [token][q_head], to fill in; null if no sink needs them
  TileOrder order;
  Lead lead;
};

/// Memory is aligned to 64 bytes, and so are its sizes.
struct BackwardKernels {
  size_t (*scratch_bytes)(const Shape&);
  size_t (*sums_bytes)(const Shape&, int32_t keys);
  void (*clear_sums)(const Shape&, int32_t keys, void* sums);
  void (*run)(const BackwardProblem&, const BackwardTask&, void* scratch);
  /// Once all the tasks that add to them have run.
  void (*write_sums)(const BackwardProblem&, const BackwardTask&);
  void (*sum_sinks)(const BackwardProblem&, const RowTerms*);
};

}  // namespace trunkline::cpu
