#include "api/batch.h"

#include "api/argument.h"
#include "core/require.h"
#include "plan/host_executor.h"

namespace trunkline::api {
namespace {

IndexArray indices_of(const Argument& argument, Device device) {
  const IndexArray array = argument.require_integers().indices();
  if (array.is_on_gpu) argument.require_device(device, "k_cache");
  return array;
}

int64_t max_query_tokens(const Shape& shape) { return plan::kMaxQueryHeads / shape.q_heads; }

}  // namespace

plan::BatchArrays check_batch(const Batch& batch, const Shape& shape, Device device) {
  const bool is_csr = batch.page_indptr.has_value();
  const Argument table("block_table", batch.block_table, is_csr ? 1 : 2,
                       is_csr ? "[entries], since page_indptr is given" : "[batch, max_pages]");
  const Argument lengths("seq_lens", batch.seq_lens, 1, "[batch]");
  const int64_t size = lengths.size(0);
  require(is_csr || table.size(0) == size, "block_table has ", table.size(0),
          " rows, but seq_lens has ", size, " entries. Give each request one of each.");
  require(size <= kMaxRequests, "seq_lens has ", size, " requests, over the limit of ",
          kMaxRequests, ". Split the batch.");
  require(batch.cu_seqlens_q || size <= max_query_tokens(shape), "seq_lens gives ", size,
          " query tokens of ", shape.q_heads, " heads, but tokens x heads is limited to ",
          plan::kMaxQueryHeads, ". Split the batch.");

  const auto offsets = [&](const char* name, const std::optional<View>& view) {
    if (!view) return IndexArray{};
    return indices_of(Argument(name, *view, 1, "[batch + 1]").require_shape({size + 1}), device);
  };
  plan::BatchArrays arrays{.block_table = indices_of(table, device),
                           .seq_lens = indices_of(lengths, device),
                           .cu_seqlens_q = offsets("cu_seqlens_q", batch.cu_seqlens_q),
                           .page_indptr = offsets("page_indptr", batch.page_indptr),
                           .has_query_offsets = batch.cu_seqlens_q.has_value(),
                           .is_csr = is_csr,
                           .size = static_cast<int32_t>(size),
                           .table_width = static_cast<int32_t>(table.size(is_csr ? 0 : 1))};
  if (is_csr) arrays.block_table.column_stride = arrays.block_table.row_stride;
  return arrays;
}

std::optional<int64_t> count_query_tokens(const plan::BatchArrays& batch, const Shape& shape) {
  if (!batch.has_query_offsets) return batch.size;
  if (batch.cu_seqlens_q.is_on_gpu) return std::nullopt;
  plan::HostExecutor exec;
  plan::refuse(plan::check_query_offsets(exec, batch, max_query_tokens(shape)), shape);
  return batch.cu_seqlens_q.at(batch.size);
}

int64_t fetch_query_tokens(const plan::BatchArrays& batch, const Shape& shape, Device device,
                           Stream stream) {
  const IndexArray& offsets = batch.cu_seqlens_q;
  const auto fetch = [&]<class Index>(Index last) {
    const Index* from = static_cast<const Index*>(offsets.data) + batch.size * offsets.row_stride;
    copy(device, &last, from, sizeof last, stream);
    return int64_t{last};
  };
  const int64_t tokens = offsets.is_int64 ? fetch(int64_t{}) : fetch(int32_t{});
  return tokens >= 0 && tokens <= max_query_tokens(shape) ? tokens : 0;
}

}  // namespace trunkline::api
