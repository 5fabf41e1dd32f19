// The gradients of attention over dense or packed K and V.
#pragma once

#include "trunkline/trunkline.h"

namespace trunkline {

/// What the forward pass gave, and the gradients of the loss with respect to it. Their tokens are
/// laid out as q's.
struct Upstream {
  View out;                     ///< [tokens, q_heads, v_dim], in q's dtype
  View lse;                     ///< [tokens, q_heads], float32
  View d_out;                   ///< like `out`
  std::optional<View> d_lse{};  ///< like `lse`, with any strides; absent: zero
};

/// Each has the shape and dtype of its input, and is written whole: with zeros for tokens that
/// belong to no sequence. They may not overlap each other or anything that is read.
struct Gradients {
  MutableView d_q;
  MutableView d_k;
  MutableView d_v;
  std::optional<MutableView> d_sink_logits{};
};

struct BackwardOptions {
  /// The same bits on every run. Only Hopper, with head dims from 72 to 128, has a way that is
  /// faster and sums d_q in no fixed order.
  bool deterministic = false;
};

/// Takes the arguments of a `paged_attention` without a block table, and head dims up to 256. Of
/// `plan_options`, only the mask counts. It refuses `batch_index`, `tree_mask`, FP8 and its scales,
/// `Inputs::rope` and `Inputs::appended`.
///
/// Its scratch memory is linear in the tokens. On a GPU it waits for nothing, and a bad length or
/// offset that lies there makes every gradient NaN.
void attention_backward(const Inputs& inputs, const Batch& batch, const Upstream& upstream,
                        const Gradients& gradients, const PlanOptions& plan_options = {},
                        const RunOptions& run_options = {}, const BackwardOptions& options = {},
                        Stream stream = nullptr);

}  // namespace trunkline
