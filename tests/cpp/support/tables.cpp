// Where a scenario's requests lie, and the arrays of its batch.
#include <algorithm>
#include <limits>
#include <map>
#include <numeric>
#include <utility>

#include "support/scenario.h"

namespace trunkline::test {
namespace {

int node_at(const Request& request, int position, int private_node) {
  for (const Request::Node& node : request.path) {
    position -= node.tokens;
    if (position < 0) return node.id;
  }
  return private_node;
}

/// A page belongs to the node of its last token: one that a fork cuts in two is not shared. Nor is
/// one that is appended to.
void assign_pages(Case& spec, int page_tokens, std::mt19937& random) {
  std::map<std::pair<int, int>, int> page_of_node_and_start;
  std::vector<Request*> derived;
  for (Request& request : spec.requests) {
    if (!request.pages.empty()) continue;
    derived.push_back(&request);
    const int tokens = request.tokens_in_cache();
    const int private_node = -static_cast<int>(derived.size());
    for (int start = 0; start < tokens; start += page_tokens) {
      const int last = std::min(start + page_tokens, tokens) - 1;
      const bool is_written = spec.append && last >= tokens - request.queries;
      const int node = is_written ? private_node : node_at(request, last, private_node);
      const int next = static_cast<int>(page_of_node_and_start.size());
      request.pages.push_back(
          page_of_node_and_start.try_emplace({node, start}, next).first->second);
    }
  }
  std::vector<int> ids(page_of_node_and_start.size());
  std::iota(ids.begin(), ids.end(), 1);
  std::shuffle(ids.begin(), ids.end(), random);
  for (Request* request : derived) {
    for (int& page : request->pages) page = ids[page];
  }
}

template <class Value>
Array per_request(const Case& spec, Value value) {
  std::vector<double> values;
  for (const Request& request : spec.requests) values.push_back(std::invoke(value, request));
  return Array::of(spec.index_dtype, {std::ssize(values)}, values, spec.layout);
}

Array vector_of(const Case& spec, const std::vector<int>& values) {
  return Array::of(spec.index_dtype, {std::ssize(values)}, {values.begin(), values.end()},
                   spec.layout);
}

/// Each request's row of the table. With `batch_index` they run backwards after a spare one, and a
/// request whose pages begin a longer one's takes that row.
std::vector<int> choose_rows(const Case& spec) {
  const int batch = static_cast<int>(spec.requests.size());
  std::vector<int> rows(batch);
  std::iota(rows.begin(), rows.end(), 0);
  for (int i = 0; spec.batch_index && i < batch; ++i) {
    const std::vector<int>* longest = &spec.requests[i].pages;
    for (int other = 0; other < batch; ++other) {
      const std::vector<int>& pages = spec.requests[other].pages;
      if (std::ranges::mismatch(*longest, pages).in1 != longest->end()) continue;
      longest = &pages;
      rows[i] = batch - other;
    }
  }
  return rows;
}

Array make_table(const Case& spec, const std::vector<int>& rows) {
  const int height = static_cast<int>(rows.size()) + (spec.batch_index ? 1 : 0);
  int width = spec.padded_to.table_width;
  for (const Request& request : spec.requests) {
    width = std::max(width, static_cast<int>(request.pages.size()));
  }
  std::vector<std::optional<int>> used(std::int64_t{height} * width);
  for (std::size_t i = 0; i < rows.size(); ++i) {
    const Request& request = spec.requests[i];
    for (const int position : live(request, spec.plan)) {
      const int column = (request.left_pad + position) / spec.page_size;
      used[rows[i] * width + column] = request.pages[column];
    }
  }

  Array table = spec.layout == Layout::head_major
                    ? Array(spec.index_dtype, {width, height}).transposed(0, 1)
                    : Array(spec.index_dtype, {height, width}, spec.layout);
  for (int row = 0; row < height; ++row) {
    for (int column = 0; column < width; ++column) {
      // A copy of the row above looks like sharing to a planner that reads too far.
      const int stale = row == 0 ? 0 : static_cast<int>(table.get({row - 1, column}));
      const std::array wild{stale, -1, stale, std::numeric_limits<int>::max(), 0};
      const int unused = spec.unused_page_id.value_or(wild[row % wild.size()]);
      table.set({row, column}, used[row * width + column].value_or(unused));
    }
  }
  return table;
}

/// Packs the table's rows end to end. Each keeps up to two of its unused entries.
void convert_to_csr(Scenario& scenario) {
  const Case& spec = scenario.spec;
  const Array& table = scenario.block_table;
  std::vector<double> entries;
  std::vector<double> offsets{0};
  for (int row = 0; row < table.size(0); ++row) {
    const auto count = std::min(std::ssize(spec.requests[row].pages) + row % 3, table.size(1));
    for (int column = 0; column < count; ++column) entries.push_back(table.get({row, column}));
    offsets.push_back(static_cast<double>(entries.size()));
  }
  if (spec.padded_to.table_width > 0) entries.resize(table.size(0) * table.size(1), -1);
  scenario.page_indptr = Array::of(spec.index_dtype, {std::ssize(offsets)}, offsets, spec.layout);
  scenario.block_table = Array::of(spec.index_dtype, {std::ssize(entries)}, entries, spec.layout);
}

}  // namespace

void Scenario::place_requests(std::mt19937& random) {
  for (const Request& request : spec.requests) starts.push_back(request.left_pad);
  page_tokens = spec.page_size;
  if (spec.keys == Keys::dense) {
    page_tokens = spec.padded_to.table_width * spec.page_size;
    const int slack = spec.without_lengths || page_tokens > 0 ? 0 : 3;
    for (const Request& request : spec.requests) {
      page_tokens = std::max(page_tokens, request.tokens_in_cache() + slack);
    }
  }
  if (spec.keys == Keys::packed) {
    std::vector<int> offsets{0};
    for (std::size_t i = 0; i < starts.size(); ++i) {
      const int slack = spec.without_lengths ? 0 : static_cast<int>(i % 3);
      starts[i] += offsets.back();
      offsets.push_back(offsets.back() + spec.requests[i].tokens_in_cache() + slack);
      spec.requests[i].pages = {0};
    }
    cu_seqlens_k = vector_of(spec, offsets);
    page_tokens = std::max(offsets.back(), spec.padded_to.pages * spec.page_size);
  } else if (spec.keys == Keys::dense && !spec.batch_index) {
    for (int i = 0; i < std::ssize(spec.requests); ++i) spec.requests[i].pages = {i};
  } else {
    assign_pages(spec, page_tokens, random);
  }
}

void Scenario::make_batch() {
  const auto any = [&](auto test) { return std::ranges::any_of(spec.requests, test); };
  if (!spec.without_lengths) seq_lens = per_request(spec, &Request::tokens_in_cache);
  if (spec.seqused_q || any(&Request::unused_queries))
    seqused_q = per_request(spec, &Request::queries);
  if (spec.left_pad || any(&Request::left_pad)) left_pad = per_request(spec, &Request::left_pad);

  std::vector<int> offsets{0};
  for (const Request& request : spec.requests)
    offsets.push_back(query_tokens += request.tokens_in_q());
  const bool is_ragged = any([](const Request& request) { return request.tokens_in_q() != 1; });
  if (!spec.sequences && (is_ragged || spec.padded_to.query_tokens > 0)) {
    cu_seqlens_q = vector_of(spec, offsets);
  }

  if (spec.keys == Keys::paged) {
    const std::vector<int> rows = choose_rows(spec);
    block_table = make_table(spec, rows);
    if (spec.batch_index) batch_index = vector_of(spec, rows);
    if (spec.csr) convert_to_csr(*this);
  } else if (spec.batch_index) {
    batch_index = per_request(
        spec, [](const Request& request) { return request.pages.empty() ? 0 : request.pages[0]; });
  }
}

}  // namespace trunkline::test
