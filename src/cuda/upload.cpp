#include "cuda/upload.h"

#include <memory>

#include "core/require.h"
#include "cuda/runtime.h"

namespace trunkline::cuda {
namespace {

struct Matrix {
  const char* name;
  IndexArray& array;
  int64_t rows;
  int64_t columns;

  bool needs_upload() const { return array.is_given && !array.is_on_gpu && rows * columns > 0; }
  size_t bytes() const { return round_up(rows * columns * (array.is_int64 ? 8 : 4), 8); }
};

/// Engines keep tables as wide as their longest context, and use little of that.
int64_t columns_in_use(const plan::BatchArrays& batch, int32_t page_size) {
  if (!batch.block_table.is_given || batch.is_csr() || batch.seq_lens.is_on_gpu)
    return batch.table_width;
  int64_t longest = 0;
  for (int32_t i = 0; i < batch.size; ++i) longest = greater(longest, batch.seq_lens.at(i));
  return lesser<int64_t>(ceil_div(lesser<int64_t>(longest, kMaxLength), page_size),
                         batch.table_width);
}

template <class Index>
void pack(const Matrix& matrix, std::byte* memory) {
  const IndexArray from = matrix.array;
  auto* to = reinterpret_cast<Index*>(memory);
  for (int64_t row = 0; row < matrix.rows; ++row) {
    const Index* entries = static_cast<const Index*>(from.data) + row * from.row_stride;
    for (int64_t i = 0; i < matrix.columns; ++i) *to++ = entries[i * from.column_stride];
  }
}

}  // namespace

UploadedBatch::UploadedBatch(const plan::BatchArrays& batch, int32_t page_size, int device,
                             cudaStream_t stream)
    : arrays_(batch) {
  const int64_t size = batch.size;
  const Matrix matrices[] = {
      {"block_table", arrays_.block_table, batch.is_csr() ? 1 : batch.table_rows,
       columns_in_use(batch, page_size)},
      {"seq_lens", arrays_.seq_lens, size, 1},
      {"cu_seqlens_q", arrays_.cu_seqlens_q, size + 1, 1},
      {"page_indptr", arrays_.page_indptr, size + 1, 1},
      {"cu_seqlens_k", arrays_.cu_seqlens_k, size + 1, 1},
      {"seqused_q", arrays_.seqused_q, size, 1},
      {"left_pad", arrays_.left_pad, size, 1},
      {"batch_index", arrays_.batch_index, size, 1}};
  size_t bytes = 0;
  for (const Matrix& matrix : matrices) {
    if (!matrix.needs_upload()) continue;
    require(
        !is_capturing(stream), matrix.name,
        " is on the host, but the stream is capturing a CUDA graph, whose replays would not see "
        "it change. Move it to the GPU, or capture only the plan's run.");
    bytes += matrix.bytes();
  }
  if (bytes == 0) return;

  memory_.emplace(device, bytes, Lifetime::one_call, stream);
  const auto staged = std::make_unique_for_overwrite<std::byte[]>(bytes);
  size_t offset = 0;
  for (const Matrix& matrix : matrices) {
    if (!matrix.needs_upload()) continue;
    IndexArray& array = matrix.array;
    (array.is_int64 ? pack<int64_t> : pack<int32_t>)(matrix, staged.get() + offset);
    array = {memory_->data() + offset, true, array.is_int64, true, matrix.columns, 1};
    offset += matrix.bytes();
  }
  if (batch.is_csr()) arrays_.block_table.row_stride = arrays_.block_table.column_stride;
  const OutsideCapture outside;
  // From pageable memory, this has read its source by the time that it returns.
  check(cudaMemcpyAsync(memory_->data(), staged.get(), bytes, cudaMemcpyDefault, stream),
        "copying the batch");
}

}  // namespace trunkline::cuda
