// A scenario's tensors and the arrays of its run.
#include <algorithm>
#include <cmath>

#include "support/scenario.h"

namespace trunkline::test {
namespace {

struct Slot {
  Index at;
  int position;
};

/// Each slot that some query sees, once. Also counts their bytes.
std::vector<Slot> find_live_slots(Scenario& scenario) {
  const Case& spec = scenario.spec;
  const std::int64_t slot_bytes = std::int64_t{spec.heads.kv} *
                                  (spec.dims.qk + (spec.dims.is_latent() ? 0 : spec.dims.v)) *
                                  size_of(scenario.k_cache.dtype());
  std::vector<Slot> slots;
  std::vector<bool> seen(scenario.k_cache.size(0) * scenario.page_tokens);
  for (int request = 0; request < std::ssize(spec.requests); ++request) {
    for (const int position : live(spec.requests[request], spec.plan)) {
      const Index at = scenario.slot(request, position);
      const std::int64_t slot = at[0] * scenario.page_tokens + at[1];
      if (!seen[slot]) slots.push_back({at, position});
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

  Array array;
  Of of;
  int first_column = 0;
};

/// The parts of K and V, given as caches or as new tokens.
std::array<Part, 3> kv_parts(const Array& k, const Array& k_rope, const Array& v, Dims dims) {
  const int last = k.rank() - 1;
  const int first = dims.is_latent() ? dims.v : 0;
  return {Part{k.slice(last, first, k.size(last) - first), Part::kK, first},
          Part{k_rope, Part::kK, dims.v}, Part{v, Part::kV}};
}

class Filler {
 public:
  Filler(const Case& spec, std::mt19937& random) : spec_(spec), random_(random) {}

  /// All heads at `index`. A formula is given `token`.
  void fill(const Part& part, Index index, int token, int position) {
    const auto& [array, of, first_column] = part;
    const Data& data = spec_.data;
    const Formula& formula = of == Part::kQ ? data.q : of == Part::kK ? data.k : data.v;
    const int heads_axis = array.rank() - 2;
    // What is turned may have only 16 bits: see `RotaryTables`.
    const bool is_cut =
        spec_.append && spec_.append->rotary_dim > 0 && array.dtype() == DType::float32;
    for (int head = 0; head < array.size(heads_axis); ++head) {
      for (int d = 0; d < array.size(heads_axis + 1); ++d) {
        index[heads_axis] = head;
        index[heads_axis + 1] = d;
        const double value = data.one_text ? hashed({of, position, head, first_column + d})
                             : formula     ? formula(token, head)
                                           : normal_(random_);
        array.set(index, is_cut ? round_to(DType::float16, static_cast<float>(value)) : value);
      }
    }
  }

 private:
  const Case& spec_;
  std::mt19937& random_;
  std::normal_distribution<float> normal_;
};

Array broadcast_array(const PerHead& given, const Case& spec, std::int64_t heads) {
  if (!given.value) return {};
  const std::int64_t batch = std::ssize(spec.requests);
  const auto filled = [&](const Shape& shape, std::int64_t rows, std::int64_t columns) {
    std::vector<double> values(rows * columns);
    for (int i = 0; i < rows * columns; ++i) values[i] = given.value(i / columns, i % columns);
    return Array::of(DType::float32, shape, values, spec.layout);
  };
  if (given.spread == Spread::both) return filled({batch, heads}, batch, heads);
  if (given.spread == Spread::heads) return filled({heads}, 1, heads);
  if (given.spread == Spread::requests) return filled({batch, 1}, batch, 1);
  if (given.spread == Spread::scalar) return filled({}, 1, 1);
  return filled({1, 1}, 1, 1).slice(0, 0, batch, 0).slice(1, 0, heads, 0);
}

void allocate_new_tokens(Scenario& scenario, const Appending& append) {
  const Case& spec = scenario.spec;
  const DType dtype = append.dtype.value_or(spec.precision.value_or(kBf16).out());
  const auto like = [&](const Array& cache) {
    return scenario.token_array(dtype, {cache.size(2), cache.size(3)}, spec.layout);
  };
  scenario.k = like(scenario.k_cache);
  scenario.k_rope = like(scenario.k_rope_cache);
  scenario.v = spec.dims.is_latent() ? scenario.k.slice(2, 0, spec.dims.v) : like(scenario.v_cache);
  if (append.rotary_dim == 0) return;

  int max_positions = std::max(spec.padded_to.table_width * spec.page_size, 1);
  Array positions;
  if (append.positions) positions = scenario.token_array(spec.index_dtype, {}, spec.layout);
  for (const QueryToken& query : scenario.queries()) {
    const auto position =
        append.positions ? static_cast<int>(append.positions(query.token, 0)) : query.position;
    if (append.positions) positions.set({query.token}, position);
    max_positions = std::max(max_positions, position + 1);
  }
  scenario.rotary = {max_positions, append.rotary_dim, append.interleaved, append.table_dtype,
                     spec.layout};
  scenario.rotary.positions = positions;
  const Array& source = spec.dims.rope_apart() > 0 ? scenario.q_rope : scenario.q;
  scenario.rotated_q =
      append.q_in_place
          ? source
          : scenario.token_array(source.dtype(), {source.size(1), source.size(2)}, spec.layout);
}

/// Does to one token what a call that appends should do.
void append_by_definition(const Scenario& scenario, const QueryToken& query) {
  const Case& spec = scenario.spec;
  const RotaryTables& rotary = scenario.rotary;
  const int position = rotary.positions.exists()
                           ? static_cast<int>(rotary.positions.get({query.token}))
                           : std::max(query.position, 0);
  const bool is_apart = spec.dims.rope_apart() > 0;
  const int first_turned = spec.dims.cache == Cache::latent ? spec.dims.v : 0;

  const Array& q = is_apart ? scenario.q_rope : scenario.q;
  for (int head = 0; head < spec.heads.q; ++head) {
    q.set_row({query.token, head},
              rotary.turned(q.row({query.token, head}), position, first_turned));
  }
  if (query.position < 0) return;
  const Index slot = scenario.slot(query.request, query.position);
  for (int head = 0; head < spec.heads.kv; ++head) {
    const auto store = [&](const Array& from, const Array& cache, double scale, bool is_turned) {
      std::vector<float> row = from.row({query.token, head});
      if (is_turned) row = rotary.turned(row, position, first_turned);
      const bool is_quantised = from.dtype() == kE4m3 && cache.dtype() == kE4m3;
      for (float& x : row) x /= is_quantised ? 1 : static_cast<float>(scale);
      cache.set_row({slot[0], slot[1], head}, row);
    };
    const auto [q_scale, k_scale, v_scale] = scenario.scales(query.request, head);
    store(scenario.k, scenario.k_cache, k_scale, !is_apart);
    store(scenario.k_rope, scenario.k_rope_cache, k_scale, is_apart);
    if (!spec.dims.is_latent()) store(scenario.v, scenario.v_cache, v_scale, false);
  }
}

void poison_slot(const Scenario& scenario, Index slot) {
  for (const Array& cache : {scenario.k_cache, scenario.v_cache, scenario.k_rope_cache}) {
    cache.slice(0, slot[0], 1).slice(1, slot[1], 1).poison();
  }
}

}  // namespace

void Scenario::allocate_inputs() {
  const Precision precision = spec.precision.value_or(kBf16);
  const auto [heads, kv_heads] = spec.heads;
  const int rope_dim = spec.dims.rope_apart();
  const int qk_dim = spec.dims.qk - rope_dim;
  const int v_dim = spec.dims.v;
  const std::int64_t page_size = page_tokens;
  int pages = spec.keys == Keys::packed ? 1 : 0;
  if (spec.keys == Keys::paged || spec.batch_index) pages = std::max(spec.padded_to.pages, 1);
  for (const Request& request : spec.requests) {
    for (const int page : request.pages) pages = std::max(pages, page + 1);
  }

  const int packed_heads = spec.layout == Layout::interleaved ? heads + 2 * kv_heads : heads;
  q = token_array(precision.q, {packed_heads, qk_dim}, spec.layout).slice(1, 0, heads);
  if (spec.layout == Layout::interleaved) {
    const Array pool(precision.cache, {pages, 2 * page_size, kv_heads, std::max(qk_dim, v_dim)});
    k_cache = pool.slice(1, 0, page_size).slice(3, 0, qk_dim);
    v_cache = pool.slice(1, page_size, page_size).slice(3, 0, v_dim);
  } else if (spec.layout == Layout::fused) {
    const Array pool(precision.cache, {pages, page_size, kv_heads, qk_dim + v_dim});
    k_cache = pool.slice(3, 0, qk_dim);
    v_cache = pool.slice(3, qk_dim, v_dim);
  } else {
    k_cache = Array(precision.cache, {pages, page_size, kv_heads, qk_dim}, spec.layout);
    v_cache = Array(precision.cache, {pages, page_size, kv_heads, v_dim},
                    spec.v_layout.value_or(spec.layout));
  }
  if (spec.dims.is_latent()) v_cache = k_cache.slice(3, 0, v_dim);

  const Layout rope_layout =
      rope_dim == 0 ? Layout::token_major : spec.rope_layout.value_or(spec.layout);
  q_rope = token_array(precision.q, {heads, rope_dim}, rope_layout);
  k_rope_cache = Array(precision.cache, {pages, page_size, kv_heads, rope_dim}, rope_layout);
  if (spec.append) allocate_new_tokens(*this, *spec.append);
}

void Scenario::make_scoring() {
  const Scoring& scoring = spec.scoring;
  alibi_slopes = broadcast_array(scoring.alibi_slopes, spec, spec.heads.q);
  q_scale = broadcast_array(scoring.q_scale, spec, spec.heads.kv);
  k_scale = broadcast_array(scoring.k_scale, spec, spec.heads.kv);
  v_scale = broadcast_array(scoring.v_scale, spec, spec.heads.kv);
  if (spec.append && spec.dims.is_latent()) {  // which is stored with one scale
    v_scale = k_scale;
    spec.run.v_scale = spec.run.k_scale;
  }
  if (scoring.sink_logits) {
    sink_logits = Array(scoring.sink_dtype, {spec.heads.q}, spec.layout);
    for (int head = 0; head < spec.heads.q; ++head)
      sink_logits.set({head}, scoring.sink_logits(0, head));
  }
  if (!scoring.tree_mask) return;
  int width = std::max(spec.padded_to.query_tokens, 1);
  for (const Request& request : spec.requests) {
    width = std::max(width, spec.sequences ? request.tokens_in_q() : request.queries);
  }
  tree_mask = token_array(DType::boolean, {width}, spec.layout);
  for (const QueryToken& query : queries()) {
    for (int key = 0; key < spec.requests[query.request].queries; ++key) {
      tree_mask.set({query.token, key}, scoring.tree_mask(query.number, key));
    }
  }
}

void Scenario::fill_inputs(Contents contents, std::mt19937& random) {
  before = used = tensors();
  const std::vector<Slot> slots = find_live_slots(*this);
  if (contents == kTablesOnly) return;

  Filler filler(spec, random);
  for (const QueryToken& query : queries()) {
    for (const Part& part : {Part{q, Part::kQ}, Part{q_rope, Part::kQ, spec.dims.v}}) {
      filler.fill(part, {query.token}, query.token, query.position);
    }
  }
  for (const Part& part : kv_parts(k_cache, k_rope_cache, v_cache, spec.dims)) {
    for (const auto& [at, position] : slots) filler.fill(part, at, position, position);
  }
  if (!spec.append) return;

  for (const QueryToken& query : queries()) {
    if (query.position < 0) continue;
    poison_slot(*this, slot(query.request, query.position));
    for (const Part& part : kv_parts(k, k_rope, v, spec.dims)) {
      filler.fill(part, {query.token}, query.position, query.position);
    }
  }
  before = tensors().clone();
  for (const QueryToken& query : queries()) append_by_definition(*this, query);
  used = tensors().clone();
  tensors().assign(before);
}

}  // namespace trunkline::test
