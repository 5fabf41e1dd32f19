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

/// A view that was left as `{}` is absent.
std::optional<View> if_given(const View& view) {
  return view.rank == 0 && view.data == nullptr ? std::nullopt : std::optional(view);
}

void check_combination(const Batch& batch, const Form& form) {
  const bool has_table = if_given(batch.block_table).has_value();
  const auto exclude = [](bool has_both, const char* first, const char* second) {
    require(!has_both, first, " is given together with ", second, ". Pass only one of them.");
  };
  exclude(batch.cu_seqlens_k && has_table, "cu_seqlens_k", "block_table");
  exclude(batch.batch_index && batch.cu_seqlens_k, "batch_index", "cu_seqlens_k");
  exclude(batch.batch_index && batch.page_indptr, "batch_index", "page_indptr");
  exclude(batch.cu_seqlens_q && form.sequence_tokens, "cu_seqlens_q",
          "a q of [batch, seq, heads, dim]");
  require(has_table || !batch.page_indptr, "page_indptr is given without block_table. Pass both.");
  require(!has_table || if_given(batch.seq_lens),
          "block_table is given without seq_lens. Pass both.");
  require(!has_table || !form.has_empty_pages,
          "k_cache has pages of 0 tokens, but needs a page size of at least 1.");
  require(batch.cu_seqlens_k.has_value() == form.has_packed_caches, "cu_seqlens_k is ",
          form.has_packed_caches ? "missing, but the plan was made with"
                                 : "given, but the plan was made without",
          " it. Make a plan for this batch.");
}

/// From the first array that tells it.
std::pair<int64_t, const char*> batch_size(const Batch& batch, const Shape& shape) {
  const auto entries = [](const char* name, const View& view, const char* layout) {
    return Argument(name, view, 1, layout).size(0);
  };
  if (if_given(batch.seq_lens)) return {entries("seq_lens", batch.seq_lens, "[batch]"), "seq_lens"};
  if (batch.batch_index)
    return {entries("batch_index", *batch.batch_index, "[batch]"), "batch_index"};
  if (!batch.cu_seqlens_k) return {shape.pages, "k_cache"};
  return {greater<int64_t>(entries("cu_seqlens_k", *batch.cu_seqlens_k, "[batch + 1]") - 1, 0),
          "cu_seqlens_k"};
}

}  // namespace

plan::BatchArrays check_batch(const Batch& batch, const Purpose& purpose) {
  const Shape& shape = purpose.settings.shape;
  check_combination(batch, purpose.form);
  const auto sized = batch_size(batch, shape);
  const int64_t size = sized.first;
  const int64_t queries_each = purpose.form.sequence_tokens.value_or(1);
  require(size <= kMaxRequests, sized.second, " has ", size, " requests, over the limit of ",
          kMaxRequests, ". Split the batch.");
  require(batch.cu_seqlens_q || size * queries_each <= max_query_tokens(shape), sized.second,
          " gives ", size * queries_each, " query tokens of ", shape.q_heads,
          " heads, but tokens x heads is limited to ", plan::kMaxQueryHeads, ". Split the batch.");

  const auto vector = [&](const char* name, const std::optional<View>& view, int64_t extra) {
    if (!view) return IndexArray{};
    const Argument array(name, *view, 1, extra == 0 ? "[batch]" : "[batch + 1]");
    return indices_of(array.require_shape({size + extra}), purpose.device);
  };
  plan::BatchArrays arrays{.block_table = {},
                           .seq_lens = vector("seq_lens", if_given(batch.seq_lens), 0),
                           .cu_seqlens_q = vector("cu_seqlens_q", batch.cu_seqlens_q, 1),
                           .page_indptr = vector("page_indptr", batch.page_indptr, 1),
                           .cu_seqlens_k = vector("cu_seqlens_k", batch.cu_seqlens_k, 1),
                           .seqused_q = vector("seqused_q", batch.seqused_q, 0),
                           .left_pad = vector("left_pad", batch.left_pad, 0),
                           .batch_index = vector("batch_index", batch.batch_index, 0),
                           .size = static_cast<int32_t>(size),
                           .queries_each = static_cast<int32_t>(queries_each),
                           .table_rows = shape.pages,
                           .table_width = 1,
                           .page_tokens = purpose.form.has_empty_pages ? 0 : shape.page_size};
  const char* holder = "k_cache";
  if (if_given(batch.block_table)) {
    const bool is_csr = arrays.is_csr();
    const Argument table("block_table", batch.block_table, is_csr ? 1 : 2,
                         is_csr ? "[entries], since page_indptr is given" : "[batch, max_pages]");
    holder = table.name();
    arrays.block_table = indices_of(table, purpose.device);
    arrays.table_rows = static_cast<int32_t>(table.size(0));
    arrays.table_width = static_cast<int32_t>(table.size(is_csr ? 0 : 1));
    if (is_csr) arrays.block_table.column_stride = arrays.block_table.row_stride;
  }
  require(arrays.table_rows == size || batch.page_indptr || batch.cu_seqlens_k || batch.batch_index,
          holder, " has ", arrays.table_rows, " rows, but seq_lens has ", size,
          " entries. Give each request one of each.");
  return arrays;
}

std::optional<int64_t> count_query_tokens(const plan::BatchArrays& batch, const Shape& shape) {
  if (!batch.cu_seqlens_q.is_given) return int64_t{batch.size} * batch.queries_each;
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
