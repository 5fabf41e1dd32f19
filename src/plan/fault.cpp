#include "plan/fault.h"

#include <string>

#include "core/require.h"
#include "plan/settings.h"

namespace trunkline::plan {

void refuse(const Fault& fault, const Shape& shape) {
  const auto& [kind, layout, row, column, value, context, table_row] = fault;
  const bool is_csr = layout == Layout::csr;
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
    case Fault::Kind::used_queries:
      fail("seqused_q[", row, "] is ", value, ", but that request has ", context,
           " query tokens. Give 0 to ", context, ".");
    case Fault::Kind::batch_index:
      fail("batch_index[", row, "] is ", value, ", but ",
           layout == Layout::dense ? "k_cache" : "block_table", " has ", context,
           " rows. Give the number of one of them.");
    case Fault::Kind::left_pad:
      fail("left_pad[", row, "] is ", value, ", but that request has ", context,
           " tokens, padding included. Give 0 to ", context, ".");
    case Fault::Kind::offset:
      require(is_csr, "cu_seqlens_k[", row, "] is ", value, ", but the offsets must lie from 0 to ",
              context,
              ", the tokens of k_cache, and never fall. Pass the running sums of the "
              "requests' key counts.");
      fail("page_indptr[", row, "] is ", value, ", but the offsets must lie from 0 to ", context,
           ", the size of block_table, and never fall. Pass the running sums of the requests' "
           "page counts.");
    case Fault::Kind::length:
      require(value >= 0 && value <= kMaxLength, "seq_lens[", row, "] is ", value,
              ". Give a length from 0 to ", kMaxLength, ".");
      require(layout == Layout::table || is_csr, "seq_lens[", row, "] is ", value, ", but ",
              layout == Layout::packed ? "by cu_seqlens_k" : "in k_cache",
              " that request has room for only ", context,
              " tokens. Correct the length, or pass more room.");
      fail("seq_lens[", row, "] is ", value, ", but ", is_csr ? "by page_indptr its" : "a",
           " row of block_table holds only ", context, " tokens (", context / shape.page_size,
           " pages of ", shape.page_size, "). Widen the table or correct the length.");
    case Fault::Kind::page:
      fail("block_table[", is_csr ? "" : std::to_string(table_row) + ", ", column, "] is ", value,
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
