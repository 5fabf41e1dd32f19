#include "support/scenario.h"

#include <algorithm>
#include <utility>

namespace trunkline::test {
namespace {

double broadcast(const Array& array, int request, int head) {
  if (array.rank() < 2) return array.get({array.rank() == 0 ? 0 : head});
  return array.get({request, array.size(1) == 1 ? 0 : head});
}

std::optional<View> view_of(const Array& array, Device device) {
  return array.exists() ? std::optional<View>(array.on(device)) : std::nullopt;
}

}  // namespace

Scenario::Scenario(Case description, Contents contents) : spec(std::move(description)) {
  std::mt19937 random(spec.seed);
  spec.precision = spec.precision.value_or(kBf16);
  while (std::ssize(spec.requests) < spec.padded_to.requests) {
    spec.requests.push_back({.queries = spec.padded_to.query_tokens > 0 ? 0 : 1});
  }
  if (spec.sequences && !spec.requests.empty()) {
    const int seq = std::ranges::max(spec.requests, {}, &Request::tokens_in_q).tokens_in_q();
    for (Request& request : spec.requests) request.unused_queries = seq - request.queries;
  }
  place_requests(random);
  make_batch();
  allocate_inputs();
  make_scoring();
  fill_inputs(contents, random);
}

Inputs Scenario::inputs(Device device) const {
  const auto cache = [&](const Array& array) {
    View view = array.on(device);
    if (spec.keys != Keys::packed) return view;
    std::shift_left(view.shape.begin(), view.shape.end(), 1);
    std::shift_left(view.strides.begin(), view.strides.end(), 1);
    --view.rank;
    return view;
  };
  Inputs inputs{q.on(device), cache(k_cache), cache(v_cache)};
  if (spec.dims.rope_apart() > 0) inputs.rope = {q_rope.on(device), cache(k_rope_cache)};
  if (!spec.append) return inputs;
  Inputs::Appended& appended =
      inputs.appended.emplace(Inputs::Appended{k.on(device), v.on(device)});
  if (inputs.rope) appended.k_rope = k_rope.on(device);
  if (rotated_q.exists()) {
    appended.rotary = rotary.on(device);
    appended.rotated_q = rotated_q.on(device);
  }
  return inputs;
}

Batch Scenario::batch(Device device) const {
  if (spec.tables_on_host) device = Device::cpu();
  return {.block_table = view_of(block_table, device).value_or(View{}),
          .seq_lens = view_of(seq_lens, device).value_or(View{}),
          .cu_seqlens_q = view_of(cu_seqlens_q, device),
          .page_indptr = view_of(page_indptr, device),
          .cu_seqlens_k = view_of(cu_seqlens_k, device),
          .seqused_q = view_of(seqused_q, device),
          .left_pad = view_of(left_pad, device),
          .batch_index = view_of(batch_index, device)};
}

RunOptions Scenario::options(Device device) const {
  RunOptions options = spec.run;
  options.alibi_slopes = view_of(alibi_slopes, device);
  options.sink_logits = view_of(sink_logits, device);
  options.tree_mask = view_of(tree_mask, device);
  if (const auto view = view_of(q_scale, device)) options.q_scale = *view;
  if (const auto view = view_of(k_scale, device)) options.k_scale = *view;
  if (const auto view = view_of(v_scale, device)) options.v_scale = *view;
  return options;
}

Plan Scenario::plan(Device device) const { return {inputs(device), batch(device), spec.plan}; }

Result Scenario::blank_result() const {
  const DType dtype = spec.fp32_out ? DType::float32 : spec.precision.value_or(kBf16).out();
  return {token_array(dtype, {spec.heads.q, spec.dims.v}, spec.layout),
          token_array(DType::float32, {spec.heads.q}, spec.layout)};
}

Result Scenario::run(Plan& plan, Device device) const {
  Result result = blank_result();
  plan.run(inputs(device), result.on(device), options(device));
  return collect(result);
}

Result Scenario::collect(Result result) const {
  result.fetch();
  result.side_effect = first_side_effect();
  return result;
}

Result Scenario::run(Device device) const {
  Plan fresh = plan(device);
  return run(fresh, device);
}

std::string Scenario::first_side_effect() const {
  if (!spec.append) return "";
  for (const Array& array : tensors().all()) array.fetch();
  std::string fault;
  const auto expect = [&](const char* name, const Array& array, const Array& wanted) {
    const auto at = std::ranges::mismatch(array.bytes(), wanted.bytes());
    if (!fault.empty() || at.in1 == array.bytes().end()) return;
    fault = "byte " + std::to_string(at.in1 - array.bytes().begin()) + " of " + name + " is " +
            std::to_string(*at.in1) + ", not " + std::to_string(*at.in2);
  };
  const Tensors& queries = spec.append->q_in_place ? used : before;
  expect("q", q, queries.q);
  expect("q_rope", q_rope, queries.q_rope);
  expect("k_cache", k_cache, used.k_cache);
  expect("v_cache", v_cache, used.v_cache);
  expect("k_rope_cache", k_rope_cache, used.k_rope_cache);
  tensors().assign(before);
  if (rotated_q.exists() && !spec.append->q_in_place) {
    rotated_q.fetch();
    if (!rotated_q.gaps_hold_poison()) fault = "a gap in rotated_q was written";
    rotated_q.poison();
  }
  return fault;
}

bool Scenario::is_untouched() const {
  for (const Array& array : tensors().all()) array.fetch();
  return std::ranges::equal(tensors().all(), before.all(), {}, &Array::bytes, &Array::bytes);
}

void Scenario::assign(const Scenario& other) {
  tensors().assign(other.tensors());
  for (const auto array :
       {&Scenario::block_table, &Scenario::seq_lens, &Scenario::cu_seqlens_q,
        &Scenario::page_indptr, &Scenario::cu_seqlens_k, &Scenario::seqused_q, &Scenario::left_pad,
        &Scenario::batch_index, &Scenario::alibi_slopes, &Scenario::sink_logits,
        &Scenario::tree_mask, &Scenario::q_scale, &Scenario::k_scale, &Scenario::v_scale,
        &Scenario::k, &Scenario::v, &Scenario::k_rope}) {
    (this->*array).assign(other.*array);
  }
  rotary.positions.assign(other.rotary.positions);
  spec = other.spec;
  starts = other.starts;
  if (!spec.append) return;
  before = other.before;
  used = other.used;
}

std::vector<QueryToken> Scenario::queries() const {
  std::vector<QueryToken> all;
  int first = 0;
  for (int i = 0; i < std::ssize(spec.requests); ++i) {
    const Request& request = spec.requests[i];
    for (int number = 0; number < request.queries; ++number) {
      all.push_back({first + number, i, number, request.position(number)});
    }
    first += request.tokens_in_q();
  }
  return all;
}

Index Scenario::slot(int request, int position) const {
  const int place = starts[request] + position;
  return {spec.requests[request].pages[place / page_tokens], place % page_tokens};
}

std::array<double, 3> Scenario::scales(int request, int kv_head) const {
  const auto value = [&](const Array& array, const Scale& number) {
    return array.exists() ? broadcast(array, request, kv_head) : std::get<double>(number);
  };
  return {value(q_scale, spec.run.q_scale), value(k_scale, spec.run.k_scale),
          value(v_scale, spec.run.v_scale)};
}

double Scenario::slope(int request, int head) const {
  return alibi_slopes.exists() ? broadcast(alibi_slopes, request, head) : 0;
}

Array Scenario::token_array(DType dtype, Shape rest, Layout layout) const {
  const std::int64_t batch = std::ssize(spec.requests);
  std::optional<std::int64_t> seq;
  if (spec.sequences) seq = query_tokens / std::max<std::int64_t>(batch, 1);
  rest.insert(rest.begin(), std::max(query_tokens, spec.padded_to.query_tokens));
  return Array::of_tokens(dtype, std::move(rest), layout, batch, seq);
}

}  // namespace trunkline::test
