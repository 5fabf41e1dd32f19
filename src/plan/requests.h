// Step 1: read the lengths and offsets, which tell the table entries that some query sees.
//
// A value is used only from the same reading that checks it. So even a caller who changes the batch
// while a GPU plans it cannot cause an access out of bounds.
#pragma once

#include "plan/fault.h"
#include "plan/kept.h"
#include "plan/settings.h"

namespace trunkline::plan {

struct BatchArrays {
  IndexArray block_table;  ///< for CSR both strides are the vector's, so a row starts anywhere
  IndexArray seq_lens;
  IndexArray cu_seqlens_q;  ///< read only if `has_query_offsets`
  IndexArray page_indptr;   ///< read only if `is_csr`
  bool has_query_offsets = false;
  bool is_csr = false;
  int32_t size = 0;
  int32_t table_width = 0;  ///< for CSR, all its entries

  TL_INLINE int64_t table_entries() const { return int64_t{table_width} * (is_csr ? 1 : size); }

  bool is_on_host() const {
    return !(block_table.is_on_gpu || seq_lens.is_on_gpu || cu_seqlens_q.is_on_gpu ||
             page_indptr.is_on_gpu);
  }
};

/// A faulty request sees nothing, so that its bad values lead nowhere.
struct Request {
  static constexpr int32_t kNoColumn = -1;

  Range queries;  ///< its tokens in q
  int32_t length = 0;
  Range live{};           ///< the positions that any of its queries sees
  Range columns{};        ///< the table entries that hold those
  int32_t given_row = 0;  ///< of the caller's table
  int32_t bad_column = kNoColumn;
  bool is_faulty = false;
  int64_t table = 0;  ///< column c is `Requests::pages[table + c]`

  TL_INLINE int32_t position(int32_t query) const { return length - queries.size() + query; }
  TL_INLINE int64_t given_page(const BatchArrays& batch, int32_t column) const {
    return batch.block_table.at(given_row, column);
  }
};

struct Requests {
  Request* each = nullptr;
  int32_t count = 0;
  bool is_valid = false;  ///< if not, the fault is the whole batch's, and `count` is 0
  Fault fault{};          ///< the first
  int64_t page_count = 0;

  // The later steps fill these.
  int32_t* order = nullptr;  ///< the request at each rank
  int32_t* pages = nullptr;
  /// [count + 1]. Gap g lies between ranks g - 1 and g; the two outermost have nothing in common.
  int32_t* common_ends = nullptr;

  TL_INLINE const Request& operator[](int32_t i) const { return each[i]; }
  TL_INLINE const Request& at_rank(int32_t rank) const { return each[order[rank]]; }
};

template <class Executor>
TL_PORTABLE Fault check_query_offsets(Executor& exec, const BatchArrays& batch,
                                      int64_t max_tokens) {
  if (!batch.has_query_offsets) return {};
  const IndexArray& offsets = batch.cu_seqlens_q;
  const int32_t bad = exec.find_first(batch.size + 1, [&](int32_t i) {
    return i == 0 ? offsets.at(0) != 0 : offsets.at(i) < offsets.at(i - 1);
  });
  if (bad <= batch.size) {
    return {.kind = Fault::Kind::query_offset, .row = bad, .value = offsets.at(bad)};
  }
  const int64_t tokens = offsets.at(batch.size);
  if (tokens <= max_tokens) return {};
  return {.kind = Fault::Kind::too_many_queries, .value = tokens, .context = max_tokens};
}

namespace detail {

/// Where a request lies in the caller's table.
struct Placement {
  int64_t length;
  int64_t row;
  int64_t end;  ///< for CSR

  TL_INLINE Placement(const BatchArrays& batch, int32_t i)
      : length(batch.seq_lens.at(i)),
        row(batch.is_csr ? batch.page_indptr.at(i) : i),
        end(batch.is_csr ? batch.page_indptr.at(i + 1) : 0) {}

  TL_INLINE Fault check(const BatchArrays& batch, int32_t i, int32_t page_size) const {
    int64_t columns = batch.table_width;
    if (batch.is_csr) {
      if (row < 0 || row > columns) return {Fault::Kind::page_offset, true, i, 0, row, columns};
      if (end < row || end > columns)
        return {Fault::Kind::page_offset, true, i + 1, 0, end, columns};
      columns = end - row;
    }
    if (length >= 0 && length <= lesser<int64_t>(columns * page_size, kMaxLength)) return {};
    return {Fault::Kind::length, batch.is_csr, i, 0, length, columns};
  }
};

/// Its `queries` are still to be checked against its neighbours'.
TL_INLINE Request read_request(const BatchArrays& batch, int32_t i, const Settings& settings) {
  const int32_t page_size = settings.shape.page_size;
  const auto query_offset = [&](int32_t at) {
    if (!batch.has_query_offsets) return at;
    return static_cast<int32_t>(
        clamped<int64_t>(batch.cu_seqlens_q.at(at), -1, kMaxQueryHeads + 1));
  };
  const Placement placement(batch, i);
  Request request{.queries = {query_offset(i), query_offset(i + 1)},
                  .is_faulty = placement.check(batch, i, page_size).exists()};
  if (request.is_faulty) return request;
  request.length = static_cast<int32_t>(placement.length);
  request.given_row = static_cast<int32_t>(placement.row);
  if (request.queries.empty() || request.length == 0) return request;
  request.live = {settings.mask.visible(request.position(0), request.length).begin, request.length};
  request.columns = {request.live.begin / page_size, (request.length - 1) / page_size + 1};
  return request;
}

}  // namespace detail

template <class Executor>
TL_PORTABLE Requests read_requests(Executor& exec, const BatchArrays& batch,
                                   const Settings& settings) {
  Request* each = exec.keep(&Kept::requests, batch.size);
  const int64_t* offsets = exec.scan(batch.size, [&](int32_t i) {
    const Request request = each[i] = detail::read_request(batch, i, settings);
    return request.columns.size();
  });

  const int64_t max_tokens = settings.limits.query_tokens;
  const bool has_bad_queries = exec.any(batch.size, [&](int32_t i) {
    const Range own = each[i].queries;
    return own.begin != (i == 0 ? 0 : each[i - 1].queries.end) || own.end < own.begin ||
           own.end > max_tokens;
  });
  if (has_bad_queries) return {.fault = check_query_offsets(exec, batch, max_tokens)};

  Requests requests;
  const int32_t bad = exec.find_first(batch.size, [&](int32_t i) { return each[i].is_faulty; });
  if (bad < batch.size) {
    requests.fault = detail::Placement(batch, bad).check(batch, bad, settings.shape.page_size);
  }
  // Only where CSR offsets fall can rows overlap, and so outgrow the table.
  if (offsets[batch.size] > batch.table_entries()) return requests;

  exec.for_each(batch.size, [&](int32_t i) { each[i].table = offsets[i] - each[i].columns.begin; });
  return {.each = each,
          .count = batch.size,
          .is_valid = true,
          .fault = requests.fault,
          .page_count = offsets[batch.size],
          .order = exec.keep(&Kept::order, batch.size),
          .pages = exec.keep(&Kept::pages, offsets[batch.size]),
          .common_ends = exec.keep(&Kept::common_ends, int64_t{batch.size} + 1)};
}

}  // namespace trunkline::plan
