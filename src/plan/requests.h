// Step 1: read the batch. Only the table entries that some query sees are checked and kept.
#pragma once

#include <type_traits>

#include "core/mask.h"
#include "core/problem.h"

namespace trunkline::plan {

/// Keeps packed row indices, and the number of work items, within 32 bits.
constexpr int64_t kMaxQueryHeads = int64_t{1} << 26;  // query tokens x q_heads

struct BatchArrays {
  IndexArray block_table;
  IndexArray seq_lens;
  IndexArray cu_seqlens_q;  ///< read only if `has_query_offsets`
  bool has_query_offsets = false;
  int32_t size = 0;
  int64_t table_width = 0;
};

/// The first bad value of a batch.
struct Fault {
  enum class Kind : std::uint8_t { none, query_offset, too_many_queries, length, page };
  Kind kind = Kind::none;
  int32_t row = 0;
  int32_t column = 0;
};

struct Request {
  Range queries;  ///< its tokens in q
  int32_t length;
  Range live;     ///< the positions that any of its queries sees
  Range columns;  ///< the table entries that hold those
  int64_t table;  ///< column c is `Requests::pages[table + c]`

  TL_INLINE int32_t position(int32_t query) const { return length - queries.size() + query; }
};

struct Requests {
  Request* each = nullptr;
  int32_t count = 0;
  int32_t* pages = nullptr;
  int64_t page_count = 0;
  int32_t page_size = 1;
  Fault fault;

  TL_INLINE const Request& operator[](int32_t i) const { return each[i]; }
  TL_INLINE int32_t page(const Request& request, int64_t column) const {
    return pages[request.table + column];
  }
};

namespace detail {

template <class Executor>
TL_PORTABLE Fault check_counts(Executor& exec, const BatchArrays& batch, const Shape& shape) {
  int64_t query_tokens = batch.size;
  if (batch.has_query_offsets) {
    const IndexArray& offsets = batch.cu_seqlens_q;
    const int32_t bad = exec.find_first(batch.size + 1, [&](int32_t i) {
      return i == 0 ? offsets.at(0) != 0 : offsets.at(i) < offsets.at(i - 1);
    });
    if (bad <= batch.size) return {Fault::Kind::query_offset, bad};
    query_tokens = offsets.at(batch.size);
  }
  if (query_tokens > kMaxQueryHeads / shape.q_heads) return {Fault::Kind::too_many_queries};

  const int64_t columns = lesser<int64_t>(batch.table_width, kMaxLength);
  const int64_t longest = lesser<int64_t>(columns * shape.page_size, kMaxLength);
  const int32_t bad = exec.find_first(batch.size, [&](int32_t i) {
    return batch.seq_lens.at(i) < 0 || batch.seq_lens.at(i) > longest;
  });
  return bad < batch.size ? Fault{Fault::Kind::length, bad} : Fault{};
}

TL_INLINE Request read_request(const BatchArrays& batch, int32_t i, const Mask& mask,
                               int32_t page_size) {
  Request request{.queries = {i, i + 1},
                  .length = static_cast<int32_t>(batch.seq_lens.at(i)),
                  .live = {},
                  .columns = {},
                  .table = 0};
  if (batch.has_query_offsets) {
    request.queries = {static_cast<int32_t>(batch.cu_seqlens_q.at(i)),
                       static_cast<int32_t>(batch.cu_seqlens_q.at(i + 1))};
  }
  if (request.queries.empty() || request.length == 0) return request;
  request.live = {mask.visible(request.position(0), request.length).begin, request.length};
  request.columns = {request.live.begin / page_size, (request.length - 1) / page_size + 1};
  return request;
}

/// Copies `count` page ids, and returns the index of the first that is no page, or `count`.
template <class Index, class Team>
TL_PORTABLE int32_t copy_pages(const Team& team, int32_t* to, const Index* from, int64_t stride,
                               int32_t count, int32_t pages) {
  using Unsigned = std::make_unsigned_t<Index>;
  const auto copy = [&](int64_t step) {
    team.for_each(count, [=](int64_t i) { to[i] = static_cast<int32_t>(from[i * step]); });
    return team.find_first(count, [=](int64_t i) {
      return static_cast<Unsigned>(from[i * step]) >= static_cast<Unsigned>(pages);
    });
  };
  return stride == 1 ? copy(1) : copy(stride);  // a constant step lets the compiler vectorise
}

}  // namespace detail

template <class Executor>
TL_PORTABLE Requests read_requests(Executor& exec, const BatchArrays& batch, const Shape& shape,
                                   const Mask& mask) {
  Requests requests{.count = batch.size,
                    .page_size = shape.page_size,
                    .fault = detail::check_counts(exec, batch, shape)};
  if (requests.fault.kind != Fault::Kind::none) return requests;

  Request* each = requests.each = exec.template allocate<Request>(batch.size);
  exec.for_each(batch.size, [&](int32_t i) {
    each[i] = detail::read_request(batch, i, mask, shape.page_size);
  });
  const int64_t* offsets = exec.scan(batch.size, [&](int32_t i) { return each[i].columns.size(); });
  requests.page_count = offsets[batch.size];
  requests.pages = exec.template allocate<int32_t>(requests.page_count);

  auto* good_end = exec.template allocate<int32_t>(batch.size);
  exec.for_each_team(batch.size, [&](int32_t i, const auto& team) {
    const IndexArray& table = batch.block_table;
    const Range columns = each[i].columns;
    const auto copy = [&](const auto* entries) {
      const int64_t first = i * table.row_stride + columns.begin * table.column_stride;
      return detail::copy_pages(team, requests.pages + offsets[i], entries + first,
                                table.column_stride, columns.size(), shape.pages);
    };
    int32_t good = 0;
    if (!columns.empty()) {
      good = table.is_int64 ? copy(static_cast<const int64_t*>(table.data))
                            : copy(static_cast<const int32_t*>(table.data));
    }
    team.once([&] {
      each[i].table = offsets[i] - columns.begin;
      good_end[i] = columns.begin + good;
    });
  });
  const int32_t bad =
      exec.find_first(batch.size, [&](int32_t i) { return good_end[i] < each[i].columns.end; });
  if (bad < batch.size) requests.fault = {Fault::Kind::page, bad, good_end[bad]};
  return requests;
}

}  // namespace trunkline::plan
