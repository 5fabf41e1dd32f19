// A bad value in a batch. The planner finds it, perhaps on a GPU; the host puts it into words.
#pragma once

#include "core/problem.h"

namespace trunkline::plan {

/// How a batch says where its requests' tokens lie.
enum class Layout : std::uint8_t { table, csr, dense, packed };

struct Fault {
  /// What `value` is, and what `context` is.
  enum class Kind : std::uint8_t {
    none,
    query_offset,      ///< cu_seqlens_q[row]
    too_many_queries,  ///< the query tokens; the most that the plan takes
    used_queries,      ///< seqused_q[row]; the request's query tokens
    offset,            ///< page_indptr[row] or cu_seqlens_k[row]; the most that it may be
    batch_index,       ///< batch_index[row]; the rows that there are
    length,            ///< seq_lens[row]; the tokens that its row holds
    left_pad,          ///< left_pad[row]; seq_lens[row]
    page,              ///< block_table[table_row, column]; seq_lens[row]
    other_q,           ///< the tokens of a run's q; the planned ones
    never_planned,     ///< the graph that makes the plan has not run, or the batch was changing
  };

  Kind kind = Kind::none;
  Layout layout = Layout::table;  ///< for CSR, `column` counts from the start of the table
  int32_t row = 0;
  int32_t column = 0;
  int64_t value = 0;
  int64_t context = 0;
  int32_t table_row = 0;

  TL_INLINE bool exists() const { return kind != Kind::none; }
};

/// Throws std::invalid_argument if there is a fault.
void refuse(const Fault& fault, const Shape& shape);

}  // namespace trunkline::plan
