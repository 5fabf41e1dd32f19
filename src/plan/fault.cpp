#include "plan/fault.h"

#include <string>

#include "core/require.h"
#include "plan/settings.h"

namespace trunkline::plan {

void refuse(const Fault& fault, const Shape& shape) {
  const auto& [kind, is_csr, row, column, value, context] = fault;
  switch (kind) {
    case Fault::Kind::none:
      return;
    case Fault::Kind::query_offset:
      fail("cu_seqlens_q[", row, "] is ", value,
           ", but the offsets must start at 0 and never fall. Pass the running sums of the "
           "requests' query counts.");
    case Fault::Kind::too_many_queries:
      require(value <= kMaxQueryHeads / shape.q_heads, "cu_seqlens_q gives ", value,
              " query tokens of ", shape.q_heads, " heads, but tokens x heads is limited to ",
              kMaxQueryHeads, ". Split the batch.");
      fail("cu_seqlens_q ends at ", value, ", but the plan has capacity for ", context,
           " query tokens. Correct the offsets, or make the plan with a larger q or capacity.");
    case Fault::Kind::page_offset:
      fail("page_indptr[", row, "] is ", value, ", but the offsets must lie from 0 to ", context,
           ", the size of block_table, and never fall. Pass the running sums of the requests' "
           "page counts.");
    case Fault::Kind::length:
      require(value >= 0 && value <= kMaxLength, "seq_lens[", row, "] is ", value,
              ". Give a length from 0 to ", kMaxLength, ".");
      fail("seq_lens[", row, "] is ", value, ", but ", is_csr ? "by page_indptr its" : "a",
           " row of block_table holds only ", context * shape.page_size, " tokens (", context,
           " pages of ", shape.page_size, "). Widen the table or correct the length.");
    case Fault::Kind::page:
      fail("block_table[", is_csr ? "" : std::to_string(row) + ", ", column, "] is ", value,
           ", but k_cache has ", shape.pages, " pages, and with seq_lens[", row, "] = ", context,
           " that entry is in use. Correct the page id or the length.");
    case Fault::Kind::other_q:
      fail("q has ", value, " tokens, but the planned batch has ", context,
           ". Pass this step's q, or update the plan with this step's batch.");
    case Fault::Kind::never_planned:
      fail(
          "the plan holds no batch. If it was made while a CUDA graph was being captured, replay "
          "the graph. "
          "Otherwise the batch changed while the GPU read it: write it on the same stream.");
  }
}

}  // namespace trunkline::plan
