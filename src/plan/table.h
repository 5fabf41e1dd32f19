// Step 3: read the table. Each row's live entries are checked, copied, and compared exactly with
// the row before it in the order. This is the only step whose time grows with the table.
#pragma once

#include <type_traits>

#include "plan/requests.h"

namespace trunkline::plan {

namespace detail {

struct Unit {
  // NOLINTNEXTLINE(google-explicit-constructor)
  TL_INLINE operator int64_t() const { return 1; }
};

/// Part of a row of the caller's table.
template <class Index, class Stride>
struct Entries {
  const Index* first;
  Stride stride;

  TL_INLINE Index operator[](int64_t i) const { return first[i * stride]; }
};

/// The only entry of a dense cache's row.
struct OwnPage {
  int32_t page;

  TL_INLINE int32_t operator[](int64_t /*i*/) const { return page; }
};

/// Calls `visit(entries)`, where `entries(request, column)` gives a row from that column on.
template <class Visit>
TL_INLINE void with_entries(const IndexArray& table, Visit visit) {
  const auto with = [&](const auto* data, auto stride) {
    using Row = Entries<std::remove_cvref_t<decltype(*data)>, decltype(stride)>;
    visit([&](const Request& request, int64_t column) {
      return Row{data + request.given_row * table.row_stride + column * stride, stride};
    });
  };
  if (!table.is_given) {
    visit([](const Request& request, int64_t) { return OwnPage{request.given_row}; });
  } else if (table.is_int64) {
    with(static_cast<const int64_t*>(table.data), table.column_stride);
  } else if (table.column_stride != 1) {
    with(static_cast<const int32_t*>(table.data), table.column_stride);
  } else {  // a constant stride lets the compiler vectorise the usual table
    with(static_cast<const int32_t*>(table.data), Unit{});
  }
}

/// Two requests share a token only if they hold the same page at the same position and both see it.
/// Returns the end of the run of such tokens that starts at the first that both see, or 0.
template <class Executor, class EntriesOf>
TL_PORTABLE int32_t common_end(Executor& exec, EntriesOf entries, const Request& a,
                               const Request& b, const Settings& settings) {
  const Range both = a.live.intersect(b.live);
  if (both.empty() || a.shift != b.shift) return 0;
  const Range columns = a.columns.intersect(b.columns);
  const auto of_a = entries(a, columns.begin);
  const auto of_b = entries(b, columns.begin);
  const int64_t equal =
      exec.find_first(columns.size(), [=](int64_t i) { return of_a[i] != of_b[i]; });
  Range common{both.begin,
               a.position_at(columns.begin + equal, settings.shape.page_size, both.end)};
  if (settings.batch_invariant) common = whole_chunks_in(common);
  // A node begins where its last window does. A request whose window is far ahead would take more
  // from its neighbours' range than it adds.
  const int32_t lag = both.begin - lesser(a.live.begin, b.live.begin);
  return common.empty() || lag > common.size() ? 0 : common.end;
}

}  // namespace detail

/// Rows are independent, so on a GPU each has an executor of its own.
template <class Executor>
TL_PORTABLE void read_row(Executor& exec, const BatchArrays& batch, const Requests& requests,
                          int32_t rank, const Settings& settings) {
  Request& request = requests.each[requests.order[rank]];
  const Range columns = request.columns;
  int32_t good = 0;
  int32_t end = 0;
  if (!columns.empty()) {
    detail::with_entries(batch.block_table, [&](auto entries) {
      const auto row = entries(request, columns.begin);
      using Unsigned = std::make_unsigned_t<decltype(row[0])>;
      const auto pages = static_cast<Unsigned>(settings.shape.pages);
      int32_t* copy = requests.pages + (request.table + columns.begin);
      exec.fill(copy, columns.size(), [=](int64_t i) {
        const auto page = static_cast<Unsigned>(row[i]);
        return page < pages ? static_cast<int32_t>(page) : -1;
      });
      good = exec.find_first(columns.size(), [=](int64_t i) { return copy[i] < 0; });
      if (settings.share && rank > 0) {
        end = detail::common_end(exec, entries, requests.at_rank(rank - 1), request, settings);
      }
    });
  }
  exec.once([&] {
    if (good < columns.size()) request.bad_column = columns.begin + good;
    requests.common_ends[rank] = end;
    if (rank + 1 == requests.count) requests.common_ends[rank + 1] = 0;
  });
}

/// Once all rows are read, makes the requests with a bad page faulty.
template <class Executor>
TL_PORTABLE void set_aside_bad_rows(Executor& exec, const BatchArrays& batch, Requests& requests) {
  const auto is_bad = [&](int32_t i) { return requests[i].bad_column != Request::kNoColumn; };
  const int32_t bad = exec.find_first(requests.count, is_bad);
  if (bad == requests.count) return;
  if (!requests.fault.exists()) {
    const Request& first = requests[bad];
    requests.fault = {.kind = Fault::Kind::page,
                      .layout = batch.is_csr() ? Layout::csr : Layout::table,
                      .row = requests.given_index(bad),
                      .column = first.bad_column + (batch.is_csr() ? first.given_row : 0),
                      .value = first.given_page(batch, first.bad_column),
                      .context = first.length + first.shift,
                      .table_row = first.given_row};
  }
  exec.for_each(requests.count, [&](int32_t rank) {
    const int32_t i = requests.order[rank];
    if (is_bad(i) || (rank > 0 && is_bad(requests.order[rank - 1]))) requests.common_ends[rank] = 0;
    if (!is_bad(i)) return;
    requests.each[i].is_faulty = true;
    requests.each[i].live = {};
  });
}

}  // namespace trunkline::plan
