#include "fuzz/reading.h"

#include <algorithm>
#include <cstring>

#include "fuzz/trials.h"

namespace trunkline::test {
namespace {

template <class Visit>
void for_each_index(const std::int64_t* shape, int rank, Visit visit) {
  if (std::count(shape, shape + rank, 0) > 0) return;
  for (Index at{};;) {
    visit(at);
    int axis = rank - 1;
    for (; axis >= 0 && ++at[axis] == shape[axis]; --axis) at[axis] = 0;
    if (axis < 0) return;
  }
}

bool is_given(const View& view) { return view.rank != 0 || view.data != nullptr; }

/// An index array that may be absent.
class Entries {
 public:
  explicit Entries(const std::optional<View>& view) : exists_(view && is_given(*view)) {
    if (view && exists_) values_ = copy_of(*view, 1).values();
  }

  bool exists() const { return exists_; }
  int size() const { return static_cast<int>(values_.size()); }

  /// Wild values stay wild, but fit an int.
  int at(std::int64_t i, std::int64_t otherwise = 0) const {
    if (!exists_) return static_cast<int>(otherwise);
    expect(i >= 0 && i < size(), "accepted an index array that is too short");
    return static_cast<int>(std::clamp(values_[i], -0x1p29F, 0x1p29F));
  }

 private:
  bool exists_;
  std::vector<float> values_;
};

void expect_within(std::int64_t value, std::int64_t most, const char* what) {
  expect(value >= 0 && value <= most, "accepted " + std::to_string(value) + " as " + what);
}

void read_requests(const Arguments& call, Scenario& scenario) {
  const Batch& batch = call.batch;
  const View& q = call.inputs.q;
  const Entries table(batch.block_table), lengths(batch.seq_lens), indptr(batch.page_indptr);
  const Entries q_offsets(batch.cu_seqlens_q), k_offsets(batch.cu_seqlens_k);
  const Entries used(batch.seqused_q), pads(batch.left_pad), rows(batch.batch_index);
  const std::int64_t pages = scenario.used.k_cache.size(0);
  const std::int64_t count = lengths.exists()     ? lengths.size()
                             : rows.exists()      ? rows.size()
                             : k_offsets.exists() ? k_offsets.size() - 1
                                                  : pages;
  const std::int64_t each = q.rank == 4 ? q.shape[1] : 1;
  expect(q_offsets.at(0) == 0, "accepted query offsets that do not start at 0");
  expect_within(q_offsets.at(count, count * each), scenario.q.size(0), "the count of queries");

  scenario.spec.requests.clear();
  scenario.starts.clear();
  for (int i = 0; i < count; ++i) {
    Request request{.pages = {k_offsets.exists() ? 0 : rows.at(i, i)}};
    if (table.exists()) {
      const std::int64_t width = indptr.exists() ? 0 : batch.block_table.shape[1];
      const std::int64_t row = request.pages[0];
      if (!indptr.exists()) expect_within(row, batch.block_table.shape[0] - 1, "a row");
      const int end = indptr.at(i + 1, (row + 1) * width);
      request.pages.clear();
      for (int at = indptr.at(i, row * width); at < end; ++at)
        request.pages.push_back(table.at(at));
    }
    const int first = k_offsets.at(i);
    const int end = k_offsets.at(i + 1, std::ssize(request.pages) * scenario.page_tokens);
    if (k_offsets.exists()) expect_within(end, scenario.page_tokens, "an offset of keys");
    expect_within(first, end, "an offset of keys");
    const int length = lengths.at(i, end - first);
    expect_within(length, end - first, "a length");
    expect_within(pads.at(i), length, "a left pad");
    const int tokens = q_offsets.at(i + 1, each) - q_offsets.at(i);
    request.length = length - pads.at(i);
    request.queries = used.at(i, tokens);
    request.unused_queries = tokens - request.queries;
    expect_within(request.queries, tokens, "a request's queries");
    scenario.spec.requests.push_back(request);
    scenario.starts.push_back(first + pads.at(i));
    for (const int position : live(request, call.plan)) {
      expect_within(scenario.slot(i, position)[0], pages - 1, "a page");
    }
  }
}

void read_scoring(const RunOptions& run, Scenario& scenario) {
  const auto [heads, kv_heads] = scenario.spec.heads;
  const auto broadcast = [&](const View* view, int columns) {
    if (view == nullptr) return Array{};
    return resized(copy_of(*view, 2), DType::float32, {std::ssize(scenario.spec.requests), columns},
                   Layout::token_major);
  };
  scenario.spec.run = run;
  scenario.q_scale = broadcast(std::get_if<View>(&run.q_scale), kv_heads);
  scenario.k_scale = broadcast(std::get_if<View>(&run.k_scale), kv_heads);
  scenario.v_scale = broadcast(std::get_if<View>(&run.v_scale), kv_heads);
  scenario.alibi_slopes = broadcast(run.alibi_slopes ? &*run.alibi_slopes : nullptr, heads);
  scenario.sink_logits = run.sink_logits ? copy_of(*run.sink_logits, 1) : Array{};
  scenario.tree_mask = run.tree_mask ? copy_of(*run.tree_mask, 2) : Array{};
}

}  // namespace

bool is_vast(const View& view) {
  return std::any_of(view.shape.begin(), view.shape.begin() + view.rank,
                     [](std::int64_t size) { return size > 1 << 20; });
}

Array copy_of(const View& view, int rank) {
  Shape shape(rank, 1);
  for (int axis = 0; axis < view.rank; ++axis) {
    shape[std::max(axis + rank - view.rank, 0)] *= view.shape[axis];
  }
  Array copy(view.dtype, shape);
  auto* to = static_cast<std::byte*>(copy.on(Device::cpu()).data);
  const int size = size_of(view.dtype);
  for_each_index(view.shape.data(), view.rank, [&](const Index& at) {
    std::int64_t offset = 0;
    for (int axis = 0; axis < view.rank; ++axis) offset += at[axis] * view.strides[axis];
    std::memcpy(to, static_cast<const std::byte*>(view.data) + offset * size, size);
    to += size;
  });
  return copy;
}

Array resized(const Array& array, DType dtype, const Shape& shape, Layout layout) {
  Array other(dtype, shape, layout);
  const bool is_empty = array.bytes().empty();
  for_each_index(shape.data(), other.rank(), [&](const Index& at) {
    Index from{};
    for (int axis = 0; axis < array.rank() && !is_empty; ++axis) {
      from[axis] = at[axis] % array.size(axis);
    }
    const double value = is_empty ? 1 : array.get(from);
    other.set(at, std::abs(value) < 1e4 ? value : 1);  // any dtype can then hold it, or saturates
  });
  return other;
}

std::optional<Scenario> read_scenario(const Arguments& call, Scenario like) {
  const Inputs& inputs = call.inputs;
  for (const View& view :
       {inputs.q, inputs.k_cache, call.batch.block_table, call.run.tree_mask.value_or(View{})}) {
    if (is_vast(view)) return std::nullopt;
  }
  Scenario::Tensors& used = like.used;
  like.q = used.q = copy_of(inputs.q, 3);
  used.k_cache = copy_of(inputs.k_cache, 4);
  used.v_cache = copy_of(inputs.v_cache, 4);
  used.q_rope = inputs.rope ? copy_of(inputs.rope->q, 3) : used.q.slice(2, 0, 0);
  used.k_rope_cache = inputs.rope ? copy_of(inputs.rope->k_cache, 4) : used.k_cache.slice(3, 0, 0);
  const auto size = [](const Array& array, int axis) { return static_cast<int>(array.size(axis)); };
  like.page_tokens = size(used.k_cache, 1);
  like.spec.heads = {size(used.q, 1), size(used.k_cache, 2)};
  like.spec.dims = {size(used.q, 2) + size(used.q_rope, 2), size(used.v_cache, 3)};
  like.spec.precision = Precision{"", inputs.q.dtype, inputs.k_cache.dtype};
  like.spec.plan = call.plan;
  read_requests(call, like);
  read_scoring(call.run, like);
  return like;
}

}  // namespace trunkline::test
