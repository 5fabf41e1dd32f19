#include "support/scenario.h"

#include <algorithm>
#include <limits>
#include <map>
#include <numeric>
#include <random>
#include <utility>

namespace trunkline::test {
namespace {

/// What any query of the request sees.
Range live(const Request& request, const PlanOptions& mask) {
  if (request.queries == 0) return {};
  return {visible(request, 0, mask).begin, visible(request, request.queries - 1, mask).end};
}

int node_at(const Request& request, int position, int private_node) {
  for (const Request::Node& node : request.path) {
    position -= node.tokens;
    if (position < 0) return node.id;
  }
  return private_node;
}

/// A page belongs to the node of its last token: one that a fork cuts in two is not shared.
void assign_pages(Case& spec, std::mt19937& random) {
  std::map<std::pair<int, int>, int> page_of_node_and_start;
  std::vector<Request*> derived;
  for (Request& request : spec.requests) {
    if (!request.pages.empty()) continue;
    derived.push_back(&request);
    for (int start = 0; start < request.length; start += spec.page_size) {
      const int last = std::min(start + spec.page_size, request.length) - 1;
      const int node = node_at(request, last, -static_cast<int>(derived.size()));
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

void make_tables(Scenario& scenario) {
  const Case& spec = scenario.spec;
  const int batch = static_cast<int>(spec.requests.size());
  int width = spec.padded_to.table_width;
  for (const Request& request : spec.requests) {
    width = std::max(width, static_cast<int>(request.pages.size()));
  }
  const Array table = spec.layout == Layout::head_major
                          ? Array(spec.index_dtype, {width, batch}).transposed(0, 1)
                          : Array(spec.index_dtype, {batch, width}, spec.layout);
  std::vector<double> seq_lens;
  std::vector<double> offsets{0};
  for (int row = 0; row < batch; ++row) {
    const Request& request = spec.requests[row];
    seq_lens.push_back(request.length);
    offsets.push_back(offsets.back() + request.queries);

    const auto [begin, end] = live(request, spec.plan);
    for (int column = 0; column < width; ++column) {
      const int start = column * spec.page_size;
      const bool used = std::max(begin, start) < std::min(end, start + spec.page_size);
      // A copy of the row above looks like sharing to a planner that reads too far.
      const int stale = row == 0 ? 0 : static_cast<int>(table.get({row - 1, column}));
      const std::array wild{stale, -1, stale, std::numeric_limits<int>::max(), 0};
      const int unused = spec.unused_page_id.value_or(wild[row % wild.size()]);
      table.set({row, column}, used ? request.pages[column] : unused);
    }
  }
  scenario.block_table = table;
  scenario.seq_lens = Array::of(spec.index_dtype, {batch}, seq_lens, spec.layout);
  scenario.cu_seqlens_q = Array::of(spec.index_dtype, {batch + 1}, offsets, spec.layout);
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

void allocate_inputs(Scenario& scenario, Precision precision) {
  const Case& spec = scenario.spec;
  const auto [heads, kv_heads] = spec.heads;
  const int rope_dim = spec.dims.rope_apart();
  const int qk_dim = spec.dims.qk - rope_dim;
  const int v_dim = spec.dims.v;
  const std::int64_t page_size = spec.page_size;
  int pages = std::max(spec.padded_to.pages, 1);
  for (const Request& request : spec.requests) {
    scenario.query_tokens += request.queries;
    for (const int page : request.pages) pages = std::max(pages, page + 1);
  }
  const int tokens = std::max(scenario.query_tokens, spec.padded_to.query_tokens);

  const int packed_heads = spec.layout == Layout::interleaved ? heads + 2 * kv_heads : heads;
  scenario.q = Array(precision.q, {tokens, packed_heads, qk_dim}, spec.layout).slice(1, 0, heads);
  if (spec.layout == Layout::interleaved) {
    const Array pool(precision.cache, {pages, 2 * page_size, kv_heads, std::max(qk_dim, v_dim)});
    scenario.k_cache = pool.slice(1, 0, page_size).slice(3, 0, qk_dim);
    scenario.v_cache = pool.slice(1, page_size, page_size).slice(3, 0, v_dim);
  } else if (spec.layout == Layout::fused) {
    const Array pool(precision.cache, {pages, page_size, kv_heads, qk_dim + v_dim});
    scenario.k_cache = pool.slice(3, 0, qk_dim);
    scenario.v_cache = pool.slice(3, qk_dim, v_dim);
  } else {
    scenario.k_cache = Array(precision.cache, {pages, page_size, kv_heads, qk_dim}, spec.layout);
    scenario.v_cache = Array(precision.cache, {pages, page_size, kv_heads, v_dim},
                             spec.v_layout.value_or(spec.layout));
  }
  if (spec.dims.is_latent()) scenario.v_cache = scenario.k_cache.slice(3, 0, v_dim);

  const Layout rope_layout =
      rope_dim == 0 ? Layout::token_major : spec.rope_layout.value_or(spec.layout);
  scenario.q_rope = Array(precision.q, {tokens, heads, rope_dim}, rope_layout);
  scenario.k_rope_cache =
      Array(precision.cache, {pages, page_size, kv_heads, rope_dim}, rope_layout);
}

struct Slot {
  int page;
  int position;
};

/// Each slot that some query sees, once. Also counts their bytes.
std::vector<Slot> find_live_slots(Scenario& scenario) {
  const Case& spec = scenario.spec;
  const std::int64_t slot_bytes = std::int64_t{spec.heads.kv} *
                                  (spec.dims.qk + (spec.dims.is_latent() ? 0 : spec.dims.v)) *
                                  size_of(spec.precision->cache);
  std::vector<Slot> slots;
  std::vector<bool> seen(scenario.k_cache.size(0) * spec.page_size);
  for (const Request& request : spec.requests) {
    const auto [begin, end] = live(request, spec.plan);
    for (int position = begin; position < end; ++position) {
      const int page = request.pages[position / spec.page_size];
      const int slot = page * spec.page_size + position % spec.page_size;
      if (!seen[slot]) slots.push_back({page, position});
      seen[slot] = true;
      scenario.per_request_kv_bytes += slot_bytes;
    }
  }
  scenario.distinct_kv_bytes = std::ssize(slots) * slot_bytes;
  return slots;
}

/// Uniform from -2 to 2, and a function of its arguments alone.
double hashed(std::initializer_list<int> keys) {
  std::uint64_t state = 0;
  for (const int key : keys) {
    state = (state + static_cast<std::uint64_t>(key) + 1) * 0x9E37'79B9'7F4A'7C15;
    state ^= state >> 29;
  }
  return static_cast<double>(state >> 40) * 0x1p-22 - 2;
}

/// Some columns of q, K or V. A text is the same whichever arrays hold them.
struct Part {
  enum Of : std::uint8_t { kQ, kK, kV };

  const Array& array;
  const Formula& formula;
  Of of;
  int first_column = 0;
};

void fill_inputs(const Scenario& scenario, const std::vector<Slot>& slots, std::mt19937& random) {
  const Case& spec = scenario.spec;
  std::normal_distribution<float> normal;
  const auto fill_token = [&](const Part& part, int token, int position, const Index& at) {
    const auto& [array, formula, of, first_column] = part;
    const int heads_axis = of == Part::kQ ? 1 : 2;
    Index index = at;
    for (int head = 0; head < array.size(heads_axis); ++head) {
      for (int d = 0; d < array.size(heads_axis + 1); ++d) {
        index[heads_axis] = head;
        index[heads_axis + 1] = d;
        array.set(index, spec.data.one_text ? hashed({of, position, head, first_column + d})
                         : formula          ? formula(token, head)
                                            : normal(random));
      }
    }
  };

  const int v_dim = spec.dims.v;
  int token = 0;
  for (const Request& request : spec.requests) {
    for (int query = 0; query < request.queries; ++query, ++token) {
      const int position = request.length - request.queries + query;
      fill_token({scenario.q, spec.data.q, Part::kQ}, token, position, {token});
      fill_token({scenario.q_rope, spec.data.q, Part::kQ, v_dim}, token, position, {token});
    }
  }
  const auto fill_cache = [&](const Part& part) {
    for (const auto [page, position] : slots) {
      fill_token(part, position, position, {page, position % spec.page_size});
    }
  };
  const Array& k = scenario.k_cache;
  const int first = spec.dims.is_latent() ? v_dim : 0;
  fill_cache({k.slice(3, first, k.size(3) - first), spec.data.k, Part::kK, first});
  fill_cache({scenario.k_rope_cache, spec.data.k, Part::kK, v_dim});
  fill_cache({scenario.v_cache, spec.data.v, Part::kV});
}

}  // namespace

Range visible(const Request& request, int query, const PlanOptions& mask) {
  const std::int64_t position = request.length - request.queries + query;
  const std::int64_t most = request.length + request.queries;
  const auto reach = [&](std::int64_t bound) { return bound < 0 ? most : std::min(bound, most); };
  const auto clip = [&](std::int64_t at) {
    return static_cast<int>(std::clamp<std::int64_t>(at, 0, request.length));
  };
  return {clip(position - reach(mask.window.left)),
          clip(position + 1 + (mask.causal ? 0 : reach(mask.window.right)))};
}

Scenario::Scenario(Case description, Contents contents) : spec(std::move(description)) {
  std::mt19937 random(spec.seed);
  spec.precision = spec.precision.value_or(kBf16);
  while (std::ssize(spec.requests) < spec.padded_to.requests) {
    spec.requests.push_back({.queries = spec.padded_to.query_tokens > 0 ? 0 : 1});
  }
  assign_pages(spec, random);
  make_tables(*this);
  if (spec.csr) convert_to_csr(*this);
  allocate_inputs(*this, *spec.precision);
  const std::vector<Slot> slots = find_live_slots(*this);
  if (contents == kEverything) fill_inputs(*this, slots, random);
}

Inputs Scenario::inputs(Device device) const {
  Inputs inputs{q.on(device), k_cache.on(device), v_cache.on(device)};
  if (spec.dims.rope_apart() > 0) inputs.rope = {q_rope.on(device), k_rope_cache.on(device)};
  return inputs;
}

Batch Scenario::batch(Device device) const {
  if (spec.tables_on_host) device = Device::cpu();
  Batch batch{block_table.on(device), seq_lens.on(device)};
  if (spec.csr) batch.page_indptr = page_indptr.on(device);
  if (spec.padded_to.query_tokens > 0 ||
      std::ranges::any_of(spec.requests, [](const Request& r) { return r.queries != 1; })) {
    batch.cu_seqlens_q = cu_seqlens_q.on(device);
  }
  return batch;
}

Plan Scenario::plan(Device device) const { return {inputs(device), batch(device), spec.plan}; }

Result Scenario::blank_result() const {
  const DType dtype = spec.fp32_out ? DType::float32 : q.dtype();
  return {Array(dtype, {q.size(0), q.size(1), spec.dims.v}, spec.layout),
          Array(DType::float32, {q.size(0), q.size(1)}, spec.layout)};
}

Result Scenario::run(Plan& plan, Device device) const {
  Result result = blank_result();
  plan.run(inputs(device), result.on(device), spec.run);
  result.fetch();
  return result;
}

Result Scenario::run(Device device) const {
  Plan fresh = plan(device);
  return run(fresh, device);
}

}  // namespace trunkline::test
