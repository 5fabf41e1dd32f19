// Bad input to the backward pass: an error that names it and nothing written, or NaN from a GPU.
#include <algorithm>
#include <cmath>

#include "fixture.h"

namespace trunkline::test {
namespace {

/// q has 9 tokens, at offsets {0, 4, 9}, and K has 21, at {0, 8, 21}.
Case with_every_array(int dim = 16) {
  return {.requests = {{.length = 7, .queries = 3, .unused_queries = 1, .left_pad = 1},
                       {.length = 12, .queries = 5}},
          .heads = {4, 2},
          .dims = {dim},
          .scoring = {.alibi_slopes = {always(0.1)}, .sink_logits = always(1)},
          .keys = Keys::packed,
          .index_dtype = DType::int64};
}

struct BadArgument {
  const char* what;
  const char* argument;
  void (*make)(BackwardCall&);
};

void move_elsewhere(Device& device) { device = Device::cuda(device.index + 1); }
void* writable(const View& view) { return const_cast<void*>(view.data); }
View& d_lse(BackwardCall& call) { return call.upstream.d_lse.value(); }
MutableView& d_sinks(BackwardCall& call) { return call.gradients.d_sink_logits.value(); }

void use_key(BackwardCall& call, DType dtype, std::int64_t size) {
  call.run.dropout = {0.5, View::contiguous(call.inputs.q.data, dtype, {size}, call.device)};
}

// clang-format off
constexpr BadArgument kBadValues[] = {
    {"given", "block_table", [](BackwardCall& c) { c.batch.block_table = c.batch.seq_lens; }},
    {"given", "batch_index", [](BackwardCall& c) { c.batch.batch_index = c.batch.seq_lens; }},
    {"given", "page_indptr", [](BackwardCall& c) { c.batch.page_indptr = c.batch.cu_seqlens_k; }},
    {"given", "q_rope", [](BackwardCall& c) { c.inputs.rope = {c.inputs.q, c.inputs.k_cache}; }},
    {"given", "appended", [](BackwardCall& c) { c.inputs.appended = {c.inputs.k_cache, c.inputs.v_cache}; }},
    {"given", "tree_mask", [](BackwardCall& c) { c.run.tree_mask = c.upstream.lse; }},
    {"not 1", "q_scale", [](BackwardCall& c) { c.run.q_scale = 2.0; }},
    {"an array", "k_scale", [](BackwardCall& c) { c.run.k_scale = c.upstream.lse; }},
    {"not 1", "v_scale", [](BackwardCall& c) { c.run.v_scale = 0.5; }},
    {"dim of 264", "v_cache", [](BackwardCall& c) { c.inputs.v_cache.shape[2] = 264; }},
    {"dim of 12", "v_cache", [](BackwardCall& c) { c.inputs.v_cache.shape[2] = 12; }},
    {"fewer tokens than its offsets", "q", [](BackwardCall& c) { c.batch.cu_seqlens_q.reset(); }},
    {"below -1", "window", [](BackwardCall& c) { c.plan.window.left = -2; }},
    {"NaN", "scale", [](BackwardCall& c) { c.run.scale = NAN; }},
    {"negative", "softcap", [](BackwardCall& c) { c.run.softcap = -1; }},
    {"of 1", "dropout", [](BackwardCall& c) { c.run.dropout.probability = 1; }},
    {"of one word", "dropout_key", [](BackwardCall& c) { use_key(c, DType::int64, 1); }},
    {"too few tokens", "out", [](BackwardCall& c) { --c.upstream.out.shape[0]; }},
    {"strided rows", "out", [](BackwardCall& c) { c.upstream.out.strides[2] = 2; }},
    {"null", "out", [](BackwardCall& c) { c.upstream.out.data = nullptr; }},
    {"left out", "lse", [](BackwardCall& c) { c.upstream.lse = {}; }},
    {"too few heads", "lse", [](BackwardCall& c) { --c.upstream.lse.shape[1]; }},
    {"on another device", "lse", [](BackwardCall& c) { move_elsewhere(c.upstream.lse.device); }},
    {"dim unlike V's", "d_out", [](BackwardCall& c) { c.upstream.d_out.shape[2] = 8; }},
    {"expanded along its rows", "d_out", [](BackwardCall& c) { c.upstream.d_out.strides = {}; }},
    {"on another device", "d_out", [](BackwardCall& c) { move_elsewhere(c.upstream.d_out.device); }},
    {"too few tokens", "d_lse", [](BackwardCall& c) { --d_lse(c).shape[0]; }},
    {"wrong rank", "d_q", [](BackwardCall& c) { c.gradients.d_q.rank = 2; }},
    {"expanded", "d_q", [](BackwardCall& c) { c.gradients.d_q.strides[0] = 0; }},
    {"q itself", "d_q", [](BackwardCall& c) { c.gradients.d_q.data = writable(c.inputs.q); }},
    {"d_out itself", "d_q", [](BackwardCall& c) { c.gradients.d_q.data = writable(c.upstream.d_out); }},
    {"too few tokens", "d_k", [](BackwardCall& c) { --c.gradients.d_k.shape[0]; }},
    {"with q's heads", "d_k", [](BackwardCall& c) { c.gradients.d_k.shape[1] = 4; }},
    {"V itself", "d_k", [](BackwardCall& c) { c.gradients.d_k.data = writable(c.inputs.v_cache); }},
    {"d_k itself", "d_v", [](BackwardCall& c) { c.gradients.d_v = c.gradients.d_k; }},
    {"strided rows", "d_v", [](BackwardCall& c) { c.gradients.d_v.strides[2] = 2; }},
    {"on another device", "d_v", [](BackwardCall& c) { move_elsewhere(c.gradients.d_v.device); }},
    {"without sink_logits", "d_sink_logits", [](BackwardCall& c) { c.run.sink_logits.reset(); }},
    {"too few heads", "d_sink_logits", [](BackwardCall& c) { --d_sinks(c).shape[0]; }},
    {"expanded", "d_sink_logits", [](BackwardCall& c) { d_sinks(c).strides = {}; }},
    {"inside lse", "d_sink_logits", [](BackwardCall& c) { d_sinks(c).data = writable(c.upstream.lse); }},
};

constexpr BadArgument kBadTypes[] = {
    {"FP8", "k_cache", [](BackwardCall& c) { c.inputs.k_cache.dtype = c.inputs.v_cache.dtype = kE4m3; }},
    {"fp32 over bf16", "q", [](BackwardCall& c) { c.inputs.q.dtype = DType::float32; }},
    {"fp32", "out", [](BackwardCall& c) { c.upstream.out.dtype = DType::float32; }},
    {"16-bit", "lse", [](BackwardCall& c) { c.upstream.lse.dtype = DType::bfloat16; }},
    {"unlike q's", "d_out", [](BackwardCall& c) { c.upstream.d_out.dtype = DType::float16; }},
    {"16-bit", "d_lse", [](BackwardCall& c) { d_lse(c).dtype = DType::bfloat16; }},
    {"unlike q's", "d_q", [](BackwardCall& c) { c.gradients.d_q.dtype = DType::float16; }},
    {"unlike K's", "d_k", [](BackwardCall& c) { c.gradients.d_k.dtype = DType::float16; }},
    {"unlike V's", "d_v", [](BackwardCall& c) { c.gradients.d_v.dtype = DType::float16; }},
    {"unlike the logits'", "d_sink_logits", [](BackwardCall& c) { d_sinks(c).dtype = DType::float16; }},
    {"int32", "dropout_key", [](BackwardCall& c) { use_key(c, DType::int32, 2); }},
};
// clang-format on

struct BadEntry {
  const char* argument;
  Array Scenario::*array;
  int index;
  double value;
};

constexpr double kWrapsToFive = 0x1p32 + 5;

constexpr BadEntry kBadEntries[] = {
    {"cu_seqlens_q", &Scenario::cu_seqlens_q, 0, 1},
    {"cu_seqlens_q", &Scenario::cu_seqlens_q, 1, -1},
    {"cu_seqlens_q", &Scenario::cu_seqlens_q, 1, 10},
    {"cu_seqlens_q", &Scenario::cu_seqlens_q, 1, kWrapsToFive},
    {"q", &Scenario::cu_seqlens_q, 2, 10},
    {"q", &Scenario::cu_seqlens_q, 2, 1 << 20},
    {"cu_seqlens_k", &Scenario::cu_seqlens_k, 0, -1},
    {"cu_seqlens_k", &Scenario::cu_seqlens_k, 2, 7},
    {"cu_seqlens_k", &Scenario::cu_seqlens_k, 2, 22},
    {"seq_lens", &Scenario::seq_lens, 0, 9},
    {"seq_lens", &Scenario::seq_lens, 1, -1},
    {"seq_lens", &Scenario::seq_lens, 1, kWrapsToFive},
    {"seqused_q", &Scenario::seqused_q, 0, 5},
    {"seqused_q", &Scenario::seqused_q, 1, -1},
    {"left_pad", &Scenario::left_pad, 0, 9},
    {"left_pad", &Scenario::left_pad, 1, -1},
};

BackwardCall with_bad_entry(const Case& spec, const BadEntry& bad, Device device) {
  const Training training(spec);
  (training.scenario.*bad.array).set({bad.index}, bad.value);
  return {training, device};
}

bool wrote_nothing(const BackwardCall& call) {
  return call.derived.fetch().same_bits(call.training.blank());
}

ON_EVERY_KERNEL(BackwardErrors);

TEST_P(BackwardErrors, ABadArgumentIsNamedAndNothingIsWritten) {
  const Training training(with_every_array());
  const auto spoilt = [&](const BadArgument& bad) {
    BackwardCall call(training, device());
    bad.make(call);
    EXPECT_TRUE(rejects(bad.argument, call)) << bad.argument << ": " << bad.what;
    EXPECT_TRUE(wrote_nothing(call)) << bad.argument << ": " << bad.what;
    return call;
  };
  for (const BadArgument& bad : kBadValues) spoilt(bad);
  for (const BadArgument& bad : kBadTypes) {
    EXPECT_THROW(spoilt(bad)(), TypeError) << bad.argument << ": " << bad.what;
  }
  EXPECT_TRUE(matches_reference(training, training.run(device()), device()));
}

TEST_P(BackwardErrors, GradientsNeedTheSequencesOfTheirInputs) {
  BackwardCall call(Training({.requests = with_queries({6}, copies(2, 6)),
                              .keys = Keys::dense,
                              .without_lengths = true,
                              .sequences = true}),
                    device());
  std::swap(call.gradients.d_k.shape[0], call.gradients.d_k.shape[1]);
  EXPECT_TRUE(rejects("d_k", call));
  EXPECT_TRUE(wrote_nothing(call));
}

TEST_P(BackwardErrors, ABadEntryOnTheHostIsNamedAndNothingIsWritten) {
  Case spec = with_every_array();
  spec.tables_on_host = true;
  for (const BadEntry& bad : kBadEntries) {
    const BackwardCall call = with_bad_entry(spec, bad, device());
    EXPECT_TRUE(rejects(bad.argument, call)) << bad.argument << ": " << bad.value;
    EXPECT_TRUE(wrote_nothing(call)) << bad.argument << ": " << bad.value;
  }
}

TEST_P(BackwardErrors, ABadEntryOnAGpuMakesEveryGradientNan) {
  if (device().is_cpu()) GTEST_SKIP() << "the CPU throws";
  int turn = 0;
  for (const BadEntry& bad : kBadEntries) {
    SCOPED_TRACE(bad.argument + (": " + std::to_string(bad.value)));
    Case spec = with_every_array(turn % 3 == 0 ? 16 : 72);
    spec.layout = Layout::gapped;
    BackwardCall call = with_bad_entry(spec, bad, device());
    call.options.deterministic = turn++ % 3 == 1;
    for (const Array& array : call.derived.arrays) array.fill(0);
    call.derived.on(device());
    call();
    for (const Array& array : call.derived.fetch().arrays) {
      EXPECT_TRUE(std::ranges::all_of(array.values(), [](float x) { return std::isnan(x); }));
    }
    EXPECT_TRUE(call.training.spared_gaps(call.derived));
  }
  const Training training(with_every_array());
  EXPECT_TRUE(matches_reference(training, training.run(device()), device()));
}

}  // namespace
}  // namespace trunkline::test
