#include "api/batch.h"

#include "core/require.h"

namespace trunkline::api {
namespace {

constexpr int64_t kMaxRequests = int64_t{1} << 24;

}  // namespace

HostBatch::HostBatch(const Batch& batch, Device device, Stream stream) {
  const Argument table("block_table", batch.block_table, 2, "[batch, max_pages]");
  const Argument lengths("seq_lens", batch.seq_lens, 1, "[batch]");
  const int64_t size = lengths.size(0);
  require(table.size(0) == size, "block_table has ", table.size(0), " rows, but seq_lens has ",
          size, " entries. Give each request one of each.");
  require(size <= kMaxRequests, "seq_lens has ", size, " requests, over the limit of ",
          kMaxRequests, ". Split the batch.");
  arrays_.size = static_cast<int32_t>(size);
  arrays_.table_width = table.size(1);
  arrays_.block_table = fetch(table, device, stream);
  arrays_.seq_lens = fetch(lengths, device, stream);
  if (batch.cu_seqlens_q) {
    const Argument offsets("cu_seqlens_q", *batch.cu_seqlens_q, 1, "[batch + 1]");
    arrays_.cu_seqlens_q = fetch(offsets.require_shape({size + 1}), device, stream);
    arrays_.has_query_offsets = true;
  }
}

IndexArray HostBatch::fetch(const Argument& argument, Device device, Stream stream) {
  IndexArray array = argument.require_integers().indices();
  if (argument.device().is_cpu() || argument.empty()) return array;
  argument.require_device(device, "k_cache");

  // From the lowest address to the highest, gaps and all: one copy, whatever the strides.
  const int64_t last_row = array.row_stride * (argument.size(0) - 1);
  const int64_t last_column =
      array.column_stride == 0 ? 0 : array.column_stride * (argument.size(1) - 1);
  const int64_t element = size_of(argument.dtype());
  const int64_t lowest = (lesser<int64_t>(last_row, 0) + lesser<int64_t>(last_column, 0)) * element;
  const int64_t bytes = (std::abs(last_row) + std::abs(last_column) + 1) * element;
  std::vector<int64_t>& memory = fetched_.emplace_back(ceil_div(bytes, sizeof(int64_t)));
  copy(device, memory.data(), static_cast<const std::byte*>(array.data) + lowest, bytes, stream);
  array.data = reinterpret_cast<const std::byte*>(memory.data()) - lowest;
  return array;
}

void HostBatch::refuse(plan::Fault fault, const Shape& shape) const {
  const int32_t row = fault.row;
  switch (fault.kind) {
    case plan::Fault::Kind::none:
      return;
    case plan::Fault::Kind::query_offset:
      fail("cu_seqlens_q[", row, "] is ", arrays_.cu_seqlens_q.at(row),
           ", but the offsets must start at 0 and never fall. Pass the running sums of the "
           "requests' query counts.");
    case plan::Fault::Kind::too_many_queries:
      fail(arrays_.has_query_offsets ? "cu_seqlens_q" : "seq_lens", " gives ", query_tokens(),
           " query tokens of ", shape.q_heads, " heads, but tokens x heads is limited to ",
           plan::kMaxQueryHeads, ". Split the batch.");
    case plan::Fault::Kind::length: {
      const int64_t length = arrays_.seq_lens.at(row);
      require(length >= 0 && length <= kMaxLength, "seq_lens[", row, "] is ", length,
              ". Give a length from 0 to ", kMaxLength, ".");
      fail("seq_lens[", row, "] is ", length, ", but a row of block_table holds only ",
           arrays_.table_width * shape.page_size, " tokens (", arrays_.table_width, " pages of ",
           shape.page_size, "). Widen the table or correct the length.");
    }
    case plan::Fault::Kind::page:
      fail("block_table[", row, ", ", fault.column, "] is ",
           arrays_.block_table.at(row, fault.column), ", but k_cache has ", shape.pages,
           " pages, and with seq_lens[", row, "] = ", arrays_.seq_lens.at(row),
           " that entry is in use. Correct the page id or the length.");
  }
}

void HostBatch::require_query_tokens(int64_t tokens) const {
  if (arrays_.has_query_offsets) {
    require(tokens == query_tokens(), "q has ", tokens, " tokens, but cu_seqlens_q ends at ",
            query_tokens(), ". If q is padded, pass only its first rows.");
  } else {
    require(tokens == query_tokens(), "q has ", tokens,
            " tokens, but block_table and seq_lens have ", query_tokens(),
            " requests. Pass one query token per request, or cu_seqlens_q.");
  }
}

int64_t HostBatch::query_tokens() const {
  return arrays_.has_query_offsets ? arrays_.cu_seqlens_q.at(arrays_.size) : arrays_.size;
}

}  // namespace trunkline::api
