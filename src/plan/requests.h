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
  IndexArray cu_seqlens_q;
  IndexArray page_indptr;
  IndexArray cu_seqlens_k;
  IndexArray seqused_q;
  IndexArray left_pad;
  IndexArray batch_index;
  int32_t size = 0;
  int32_t queries_each = 1;  ///< without `cu_seqlens_q`
  /// Without a table, it is as if row r held only page r.
  int32_t table_rows = 0;
  int32_t table_width = 0;  ///< for CSR, all its entries
  int32_t page_tokens = 0;  ///< the page size, but 0 for empty dense caches

  TL_INLINE bool is_csr() const { return page_indptr.is_given; }
  TL_INLINE int64_t table_entries() const { return int64_t{table_width} * (is_csr() ? 1 : size); }

  template <class Test>
  bool any(Test test) const {
    return test(block_table) || test(seq_lens) || test(cu_seqlens_q) || test(page_indptr) ||
           test(cu_seqlens_k) || test(seqused_q) || test(left_pad) || test(batch_index);
  }

  bool is_on_host() const {
    return !any([](const IndexArray& array) { return array.is_on_gpu; });
  }
};

/// One `Part` of one of the batch's requests. If it is faulty it sees nothing, so that its bad
/// values lead nowhere.
struct Request {
  static constexpr int32_t kNoColumn = -1;

  Range queries;  ///< its tokens in q
  int32_t used_queries = 0;
  int32_t length = 0;
  int32_t shift = 0;      ///< the tokens of its row that come before position 0
  Range live{};           ///< the positions that any of its queries sees
  Range columns{};        ///< the table entries that hold those
  int32_t given_row = 0;  ///< of the caller's table
  int32_t bad_column = kNoColumn;
  bool is_faulty = false;
  Part part = Part::main;
  int64_t table = 0;  ///< column c is `Requests::pages[table + c]`

  TL_INLINE int32_t position(int32_t query) const { return length - used_queries + query; }
  TL_INLINE int64_t given_page(const BatchArrays& batch, int32_t column) const {
    return batch.block_table.is_given ? batch.block_table.at(given_row, column) : given_row;
  }

  /// Of a column's first token, but no further than `most`.
  TL_INLINE int32_t position_at(int64_t column, int32_t page_size, int32_t most) const {
    return static_cast<int32_t>(lesser<int64_t>(column * page_size - shift, most));
  }
};

struct Requests {
  Request* each = nullptr;  ///< the main parts in the batch's order, then the others likewise
  int32_t count = 0;
  int32_t given = 0;      ///< the batch's size
  bool is_valid = false;  ///< if not, the fault is the whole batch's, and `count` is 0
  Fault fault{};          ///< the first
  int64_t page_count = 0;

  // The later steps fill these.
  int32_t* order = nullptr;  ///< the request at each rank
  int32_t* pages = nullptr;
  /// [count + 1]. Gap g lies between ranks g - 1 and g; the two outermost have nothing in common.
  int32_t* common_ends = nullptr;

  TL_INLINE const Request& operator[](int32_t i) const { return each[i]; }
  TL_INLINE int32_t given_index(int32_t i) const { return i < given ? i : i - given; }
  TL_INLINE const Request& at_rank(int32_t rank) const { return each[order[rank]]; }
};

template <class Executor>
TL_PORTABLE Fault check_query_offsets(Executor& exec, const BatchArrays& batch,
                                      int64_t max_tokens) {
  if (!batch.cu_seqlens_q.is_given) return {};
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

/// Reads where a request lies in q and in the caches, as far as it is sound.
TL_INLINE Fault place(Request& request, const BatchArrays& batch, int32_t i) {
  using Kind = Fault::Kind;
  const auto given_or = [i](const IndexArray& array, int64_t otherwise) {
    return array.is_given ? array.at(i) : otherwise;
  };
  const auto is_outside = [](int64_t value, int64_t most) { return value < 0 || value > most; };
  const auto query_offset = [&](int32_t at) {
    if (!batch.cu_seqlens_q.is_given) return at * batch.queries_each;
    return static_cast<int32_t>(
        clamped<int64_t>(batch.cu_seqlens_q.at(at), -1, kMaxQueryHeads + 1));
  };
  request.queries = {query_offset(i), query_offset(i + 1)};
  request.used_queries = request.queries.size();
  const int64_t used = given_or(batch.seqused_q, request.used_queries);
  if (is_outside(used, request.used_queries)) {
    return {Kind::used_queries, {}, i, 0, used, request.used_queries};
  }

  const bool is_packed = batch.cu_seqlens_k.is_given;
  const Layout layout = is_packed                    ? Layout::packed
                        : batch.is_csr()             ? Layout::csr
                        : batch.block_table.is_given ? Layout::table
                                                     : Layout::dense;
  int64_t row = is_packed ? 0 : given_or(batch.batch_index, i);
  int64_t first = 0;
  int64_t room = int64_t{batch.table_width} * batch.page_tokens;
  if (is_packed || batch.is_csr()) {
    const IndexArray& offsets = is_packed ? batch.cu_seqlens_k : batch.page_indptr;
    const int64_t most = is_packed ? batch.page_tokens : batch.table_width;
    const int64_t begin = offsets.at(i);
    const int64_t end = offsets.at(i + 1);
    if (is_outside(begin, most)) return {Kind::offset, layout, i, 0, begin, most};
    if (end < begin || end > most) return {Kind::offset, layout, i + 1, 0, end, most};
    (is_packed ? first : row) = begin;
    room = (end - begin) * (is_packed ? 1 : batch.page_tokens);
  } else if (is_outside(row, batch.table_rows - 1)) {
    return {Kind::batch_index, layout, i, 0, row, batch.table_rows};
  }

  const int64_t length = given_or(batch.seq_lens, room);
  if (is_outside(length, lesser<int64_t>(room, kMaxLength))) {
    return {Kind::length, layout, i, 0, length, room};
  }
  const int64_t pad = given_or(batch.left_pad, 0);
  if (is_outside(pad, length)) return {Kind::left_pad, layout, i, 0, pad, length};
  request.used_queries = static_cast<int32_t>(used);
  request.length = static_cast<int32_t>(length - pad);
  request.shift = static_cast<int32_t>(first + pad);
  request.given_row = static_cast<int32_t>(row);
  return {};
}

namespace detail {

/// Its `queries` are still to be checked against its neighbours'.
TL_INLINE Request read_request(const BatchArrays& batch, int32_t i, Part part,
                               const Settings& settings) {
  Request request{.queries = {}, .part = part};
  request.is_faulty = place(request, batch, i).exists();
  if (request.is_faulty || request.used_queries == 0) return request;
  const Range live{settings.mask.visible(request.position(0), request.length, part).begin,
                   settings.mask.visible(request.length - 1, request.length, part).end};
  if (live.empty()) return request;
  const int32_t page_size = settings.shape.page_size;
  request.live = live;
  request.columns = {(live.begin + request.shift) / page_size,
                     (live.end - 1 + request.shift) / page_size + 1};
  return request;
}

}  // namespace detail

template <class Executor>
TL_PORTABLE Requests read_requests(Executor& exec, const BatchArrays& batch,
                                   const Settings& settings) {
  const int32_t count = batch.size * settings.mask.parts();
  Request* each = exec.keep(&Kept::requests, count);
  const int64_t* offsets = exec.scan(count, [&](int32_t i) {
    const bool is_main = i < batch.size;
    const Request request = each[i] = detail::read_request(
        batch, is_main ? i : i - batch.size, is_main ? Part::main : Part::sinks, settings);
    return request.columns.size();
  });

  const int64_t max_tokens = settings.limits.query_tokens;
  const bool has_bad_queries = exec.any(count, [&](int32_t i) {
    const Range own = each[i].queries;
    if (i >= batch.size) return own != each[i - batch.size].queries;
    return own.begin != (i == 0 ? 0 : each[i - 1].queries.end) || own.end < own.begin ||
           own.end > max_tokens;
  });
  if (has_bad_queries) return {.fault = check_query_offsets(exec, batch, max_tokens)};

  Requests requests;
  const int32_t bad = exec.find_first(batch.size, [&](int32_t i) { return each[i].is_faulty; });
  if (bad < batch.size) {
    Request spare{};
    requests.fault = place(spare, batch, bad);
  }
  // Only where CSR offsets fall can rows overlap, and so outgrow the table. Two parts may meet in
  // one page.
  if (offsets[count] > batch.table_entries() + (count - batch.size)) return requests;

  exec.for_each(count, [&](int32_t i) { each[i].table = offsets[i] - each[i].columns.begin; });
  return {.each = each,
          .count = count,
          .given = batch.size,
          .is_valid = true,
          .fault = requests.fault,
          .page_count = offsets[count],
          .order = exec.keep(&Kept::order, count),
          .pages = exec.keep(&Kept::pages, offsets[count]),
          .common_ends = exec.keep(&Kept::common_ends, int64_t{count} + 1)};
}

}  // namespace trunkline::plan
